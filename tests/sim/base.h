/* What all of the simulator shares: its knobs, its complaints and seeded choices. */
#ifndef CZ_TESTS_SIM_BASE_H
#define CZ_TESTS_SIM_BASE_H

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace sim {

constexpr int MAX_GPUS = 16;

/* What cuBLASLt turns down, in the order of CZ_SIM_REFUSE_LT's values. */
enum class LtRefusal {
    nothing,
    epilogues,
    everything,
    other_sizes,
};

/* The knobs. Each call reads the environment. */
uint64_t seed();
int n_gpus();
size_t capacity_nbytes();
size_t large_call_nbytes();
int capability();
bool refuses_pinning();
bool can_register();
bool uses_protection_keys();
LtRefusal lt_refusal();
/* The N of a knob that is set to GPU:N for this GPU, and else 0. */
size_t failing_call(const char *knob, int gpu);

/* For a broken rule that NVIDIA's libraries report too: the caller goes on to return their code. */
void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* For what would hang a real GPU, or silently go wrong there. Aborts. */
[[noreturn]] void die(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Tells a wait that is slow from one that will never end. */
class Deadline {
  public:
    Deadline();
    bool has_passed() const;

  private:
    std::chrono::steady_clock::time_point end;
};

class Random {
  public:
    explicit Random(uint64_t start = 0) : state(start)
    {
    }

    uint64_t bits();

    size_t below(size_t limit)
    {
        return bits() % limit;
    }

    bool one_in(size_t count)
    {
        return below(count) == 0;
    }

    template <typename T> void shuffle(std::vector<T> &items)
    {
        for (size_t n_left = items.size(); n_left > 1; n_left--)
            std::swap(items[n_left - 1], items[below(n_left)]);
    }

  private:
    uint64_t state;
};

} // namespace sim

#endif
