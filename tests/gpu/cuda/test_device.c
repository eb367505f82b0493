/* The device seam on a GPU: memory, copies, and the order of work. */
#include <string.h>

#include "core/memory.h"
#include "core/text.h"
#include "tests/gpu/cuda/fixture.h"

#define NBYTES (CZ_HUGE_PAGE_NBYTES + 3) /* Pinned memory of this size is registered. */

static const cz_device *device_of(void **state)
{
    const cz_gpu *gpu = *state;
    return gpu->device;
}

static void fill(unsigned char *bytes, uint64_t seed)
{
    for (size_t i = 0; i < NBYTES; i++)
        bytes[i] = (unsigned char)cz_mix(seed, i);
}

static void test_describes_itself(void **state)
{
    const cz_gpu *gpu = *state;
    size_t free_nbytes = 0;
    assert_ok(gpu->module->free_nbytes(gpu->device, &free_nbytes, &err));
    assert_in_range(free_nbytes, 1, gpu->info.total_nbytes);
    assert_true(gpu->info.capability >= 75);
    assert_true(strlen(cz_gpu_name(gpu)) > 0);
    assert_non_null(cz_gpu_stream(gpu));
    assert_string_equal(gpu->device->name, "cuda");
}

static void test_copies_and_zeroes(void **state)
{
    const cz_device *device = device_of(state);
    twin a, b;
    assert_ok(twin_create(device, CZ_UINT8, NBYTES, 0, &a, &err));
    assert_ok(twin_create(device, CZ_UINT8, NBYTES, 5, &b, &err));
    assert_int_equal((uintptr_t)a.device % 64, 0);
    fill(a.host, 1);
    assert_ok(twin_upload(&a, &err));
    assert_ok(twin_upload(&b, &err));

    assert_ok(device->copy(device->context, b.device, a.device, NBYTES, CZ_DEVICE_TO_DEVICE,
                           device->stream, &err));
    assert_ok(device->zero(device->context, (char *)b.device + 7, 1001, device->stream, &err));
    memcpy(b.host, a.host, NBYTES);
    memset((char *)b.host + 7, 0, 1001);
    assert_ok(twin_compare(&b, "the copy", &err));
    twin_free(&b);
    twin_free(&a);
}

static void test_accepts_nothing(void **state)
{
    const cz_gpu *gpu = *state;
    const cz_device *device = gpu->device;
    cz_buffer empty;
    assert_ok(cz_buffer_alloc(device, 0, &empty, &err));
    assert_ok(device->zero(device->context, NULL, 0, device->stream, &err));
    assert_ok(cz_copy_now(device, NULL, NULL, 0, CZ_HOST_TO_DEVICE, &err));
    cz_buffer_free(&empty);
    device->destroy_event(device->context, NULL);
    device->destroy_stream(device->context, NULL);
    gpu->module->close(NULL);

    cz_event *unrecorded = NULL;
    assert_ok(device->create_event(device->context, &unrecorded, &err));
    assert_ok(device->wait(device->context, device->stream, unrecorded, &err));
    assert_ok(device->finish_event(device->context, unrecorded, &err));
    device->destroy_event(device->context, unrecorded);
    assert_ok(device->finish_stream(device->context, device->stream, &err));
}

static void test_a_pageable_source_is_free_on_return(void **state)
{
    const cz_device *device = device_of(state);
    unsigned char *source = scratch_alloc(NBYTES, 1);
    twin array;
    assert_ok(twin_create(device, CZ_UINT8, NBYTES, 0, &array, &err));
    assert_ok(twin_upload(&array, &err));
    fill(array.host, 2);
    fill(source, 2);
    assert_ok(device->copy(device->context, array.device, source, NBYTES, CZ_HOST_TO_DEVICE,
                           device->stream, &err));
    memset(source, 0, NBYTES);
    assert_ok(twin_compare(&array, "the upload", &err));
    twin_free(&array);
}

/* Bytes on their way from pinned memory to the GPU, and back on a second stream. */
typedef struct round_trip {
    cz_buffer source;
    cz_buffer middle;
    cz_buffer result;
    cz_stream *stream;
    cz_event *event;
} round_trip;

static round_trip start_trip(const cz_device *device, uint64_t seed)
{
    void *context = device->context;
    round_trip trip = {0};
    assert_ok(cz_buffer_alloc(device->pinned, NBYTES, &trip.source, &err));
    assert_ok(cz_buffer_alloc(device, NBYTES, &trip.middle, &err));
    assert_ok(cz_buffer_alloc(device->pinned, NBYTES, &trip.result, &err));
    assert_ok(device->create_stream(context, &trip.stream, &err));
    assert_ok(device->create_event(context, &trip.event, &err));
    fill(trip.source.data, seed);
    assert_ok(device->pinned->zero(device->pinned->context, trip.result.data, NBYTES, NULL, &err));

    assert_ok(device->copy(context, trip.middle.data, trip.source.data, NBYTES, CZ_HOST_TO_DEVICE,
                           device->stream, &err));
    assert_ok(device->record(context, trip.event, device->stream, &err));
    assert_ok(device->wait(context, trip.stream, trip.event, &err));
    assert_ok(device->copy(context, trip.result.data, trip.middle.data, NBYTES, CZ_DEVICE_TO_HOST,
                           trip.stream, &err));
    return trip;
}

static void check_arrival(const cz_device *device, round_trip *trip, uint64_t seed)
{
    unsigned char *expected = scratch_alloc(NBYTES, 1);
    fill(expected, seed);
    assert_true(memcmp(trip->result.data, expected, NBYTES) == 0);
    device->destroy_event(device->context, trip->event);
    device->destroy_stream(device->context, trip->stream);
    cz_buffer_free(&trip->result);
    cz_buffer_free(&trip->middle);
    cz_buffer_free(&trip->source);
}

static void test_the_host_waits_for_events_and_streams(void **state)
{
    const cz_device *device = device_of(state);
    round_trip trip = start_trip(device, 3);
    assert_ok(device->record(device->context, trip.event, trip.stream, &err));
    assert_ok(device->finish_event(device->context, trip.event, &err));
    check_arrival(device, &trip, 3);

    trip = start_trip(device, 4);
    assert_ok(device->finish_stream(device->context, trip.stream, &err));
    check_arrival(device, &trip, 4);
}

static void test_releasing_waits_for_queued_work(void **state)
{
    const cz_device *device = device_of(state);
    round_trip trip = start_trip(device, 5);
    device->destroy_stream(device->context, trip.stream);
    trip.stream = NULL;
    check_arrival(device, &trip, 5);

    trip = start_trip(device, 6);
    cz_buffer_free(&trip.middle);
    check_arrival(device, &trip, 6);

    trip = start_trip(device, 7);
    cz_buffer_free(&trip.source);
    check_arrival(device, &trip, 7);
}

static void test_lack_of_memory_harms_nothing(void **state)
{
    const cz_gpu *gpu = *state;
    const size_t nbytes = 1024 * gpu->info.total_nbytes;
    cz_buffer buffer;
    assert_fails(cz_buffer_alloc(gpu->device, nbytes, &buffer, &err), CZ_ERR_MEMORY,
                 scratch_format("%s are needed", cz_bytes_text((double)nbytes).text), "are free");
    assert_null(buffer.data);
    test_copies_and_zeroes(state);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_describes_itself),
        cmocka_unit_test(test_copies_and_zeroes),
        cmocka_unit_test(test_accepts_nothing),
        cmocka_unit_test(test_a_pageable_source_is_free_on_return),
        cmocka_unit_test(test_the_host_waits_for_events_and_streams),
        cmocka_unit_test(test_releasing_waits_for_queued_work),
        cmocka_unit_test(test_lack_of_memory_harms_nothing),
    };
    return cmocka_run_group_tests(tests, open_gpu, close_gpu);
}
