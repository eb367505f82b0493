#include "tests/sim/base.h"

#include <cinttypes>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>

namespace sim {
namespace {

uint64_t number_knob(const char *knob, uint64_t fallback)
{
    const char *text = getenv(knob);
    if (text == nullptr || *text == '\0')
        return fallback;
    char *end = nullptr;
    const uint64_t value = strtoull(text, &end, 10);
    if (*text < '0' || *text > '9' || *end != '\0') {
        fprintf(stderr, "simulated GPU: %s is \"%s\"; set it to a whole number\n", knob, text);
        abort();
    }
    return value;
}

void print(const char *format, va_list arguments)
{
    char text[512];
    vsnprintf(text, sizeof text, format, arguments);
    fprintf(stderr, "simulated GPU: %s (CZ_SIM_SEED=%" PRIu64 ")\n", text, seed());
}

} // namespace

uint64_t seed()
{
    return number_knob("CZ_SIM_SEED", 1);
}

int n_gpus()
{
    const uint64_t count = number_knob("CZ_SIM_GPUS", 8);
    if (count > MAX_GPUS)
        die("CZ_SIM_GPUS is %" PRIu64 "; set it to at most %d", count, MAX_GPUS);
    return static_cast<int>(count);
}

size_t capacity_nbytes()
{
    return number_knob("CZ_SIM_MEMORY", uint64_t{80} << 30);
}

size_t large_call_nbytes()
{
    return number_knob("CZ_SIM_NCCL_LARGE_CALL", SIZE_MAX);
}

int capability()
{
    return static_cast<int>(number_knob("CZ_SIM_CAPABILITY", 90));
}

bool refuses_pinning()
{
    return number_knob("CZ_SIM_REFUSE_PINNING", 0) != 0;
}

bool can_register()
{
    return number_knob("CZ_SIM_HOST_REGISTER", 1) != 0;
}

bool uses_protection_keys()
{
    return number_knob("CZ_SIM_PROTECTION_KEYS", 1) != 0;
}

LtRefusal lt_refusal()
{
    const uint64_t value = number_knob("CZ_SIM_REFUSE_LT", 0);
    if (value > static_cast<uint64_t>(LtRefusal::other_sizes))
        die("CZ_SIM_REFUSE_LT is %" PRIu64 "; set it to at most 3", value);
    return static_cast<LtRefusal>(value);
}

size_t failing_call(const char *knob, int gpu)
{
    const char *text = getenv(knob);
    if (text == nullptr || *text == '\0')
        return 0;
    int failing_gpu = 0;
    size_t call = 0;
    char rest = 0;
    if (sscanf(text, "%d:%zu%c", &failing_gpu, &call, &rest) != 2)
        die("%s is \"%s\"; set it to GPU:N, such as 0:10", knob, text);
    return failing_gpu == gpu ? call : 0;
}

void complain(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print(format, arguments);
    va_end(arguments);
}

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print(format, arguments);
    va_end(arguments);
    abort();
}

Deadline::Deadline()
    : end(std::chrono::steady_clock::now() +
          std::chrono::seconds(number_knob("CZ_SIM_TIMEOUT", 60)))
{
}

bool Deadline::has_passed() const
{
    return std::chrono::steady_clock::now() > end;
}

/* SplitMix64. */
uint64_t Random::bits()
{
    state += 0x9e3779b97f4a7c15;
    uint64_t mixed = (state ^ (state >> 30)) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ (mixed >> 27)) * 0x94d049bb133111eb;
    return mixed ^ (mixed >> 31);
}

} // namespace sim
