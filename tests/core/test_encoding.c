#include "core/encoding.h"

#include <string.h>

#include "tests/support/support.h"

/* A string literal, with any NULs inside it, as a pointer and a size. */
#define BYTES(literal) (literal), sizeof(literal) - 1

static cz_status decode(const char *bytes, size_t nbytes, const char *expected, cz_error *err)
{
    cz_string text = {0};
    CZ_TRY(cz_string_append(&text, bytes, nbytes, err));
    const cz_status status = cz_decode_text(&text, "a.txt", err);
    if (status == CZ_OK && expected) {
        assert_string_equal(text.data, expected);
        assert_int_equal(text.length, strlen(expected));
    }
    free(text.data);
    return status;
}

static void all_marked_encodings_give_the_same_text(void **state)
{
    (void)state;
    const char *text = "z\u20ac\U0001f600";
    assert_ok(decode(BYTES("z\u20ac\U0001f600"), text, &err));
    assert_ok(decode(BYTES("\ufeffz\u20ac\U0001f600"), text, &err));
    assert_ok(decode(BYTES("\xff\xfez\0\xac\x20\x3d\xd8\0\xde"), text, &err));
    assert_ok(decode(BYTES("\xfe\xff\0z\x20\xac\xd8\x3d\xde\0"), text, &err));
    assert_ok(decode(BYTES("\xff\xfe\0\0z\0\0\0\xac\x20\0\0\0\xf6\1\0"), text, &err));
    assert_ok(decode(BYTES("\0\0\xfe\xff\0\0\0z\0\0\x20\xac\0\1\xf6\0"), text, &err));
}

static void text_may_be_empty_or_grow(void **state)
{
    (void)state;
    assert_ok(decode(BYTES(""), "", &err));
    assert_ok(decode(BYTES("\ufeff"), "", &err));
    assert_ok(decode(BYTES("\xff\xfe"), "", &err));
    assert_ok(decode(BYTES("\xff\xfe\xac\x20\xac\x20\xac\x20"), "\u20ac\u20ac\u20ac", &err));
}

static void utf8_is_checked_to_its_edges(void **state)
{
    (void)state;
    const char *const good[] = {
        "\x7f",         "\xc2\x80",         "\xe0\xa0\x80",    "\xed\x9f\xbf",
        "\xee\x80\x80", "\xf0\x90\x80\x80", "\xf4\x8f\xbf\xbf"};
    for (size_t i = 0; i < CZ_LENGTH(good); i++)
        assert_ok(decode(good[i], strlen(good[i]), good[i], &err));
    const char *const bad[] = {
        "\x80",         "\xc1\xbf",         "\xe0\x9f\xbf",     "\xed\xa0\x80",
        "\xed\xbf\xbf", "\xf0\x8f\xbf\xbf", "\xf4\x90\x80\x80", "\xf5\x80\x80\x80",
        "\xe2\x82",     "\xe2z\xac"};
    for (size_t i = 0; i < CZ_LENGTH(bad); i++)
        assert_fails(decode(bad[i], strlen(bad[i]), NULL, &err), CZ_ERR_FORMAT, "not UTF-8");
}

static void an_error_names_the_line_whatever_ends_it(void **state)
{
    (void)state;
    assert_fails(decode(BYTES("1\n2\r\n3\rcaf\xe9"), NULL, &err), CZ_ERR_FORMAT, "a.txt, line 4",
                 "0xe9");
    assert_fails(decode(BYTES("1\nz\0"), NULL, &err), CZ_ERR_FORMAT, "a.txt, line 2", "0x00");
}

static void broken_utf16_is_refused(void **state)
{
    (void)state;
    assert_fails(decode(BYTES("\xff\xfez\0z"), NULL, &err), CZ_ERR_FORMAT, "a.txt", "UTF-16LE");
    assert_fails(decode(BYTES("\xfe\xff\xd8\x3d\0z"), NULL, &err), CZ_ERR_FORMAT, "UTF-16BE");
    assert_fails(decode(BYTES("\xff\xfe\n\0z"), NULL, &err), CZ_ERR_FORMAT, "a.txt, line 2");
}

static void a_long_text_is_checked_to_its_end(void **state)
{
    (void)state;
    char *text = scratch_alloc(30001, 1);
    for (size_t i = 0; i < 30000; i += 3)
        memcpy(text + i, "\u20ac", sizeof "\u20ac");
    bool is_valid;
    assert_ok(cz_check_text(text, 30000, &is_valid, &err));
    assert_true(is_valid);
    assert_ok(cz_check_text(text, 29999, &is_valid, &err));
    assert_false(is_valid);
}

static void the_first_character_is_read_alone(void **state)
{
    (void)state;
    uint32_t character;
    assert_int_equal(cz_first_character("\u00e9\u00e8", &character), 2);
    assert_int_equal(character, 0xe9);
    assert_int_equal(cz_first_character("\u20ac\xff", &character), 3);
    assert_int_equal(character, 0x20ac);
    assert_int_equal(cz_first_character("\xe2\x82", &character), 0);
    assert_int_equal(cz_first_character("\xf4\x90\x80\x80", &character), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(all_marked_encodings_give_the_same_text),
        cmocka_unit_test(text_may_be_empty_or_grow),
        cmocka_unit_test(utf8_is_checked_to_its_edges),
        cmocka_unit_test(an_error_names_the_line_whatever_ends_it),
        cmocka_unit_test(broken_utf16_is_refused),
        cmocka_unit_test(a_long_text_is_checked_to_its_end),
        cmocka_unit_test(the_first_character_is_read_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
