/* Device and pinned memory: fenced in, full of NaN at first, and counted. These functions have a
 * lock of their own. */
#ifndef CZ_TESTS_SIM_MEMORY_H
#define CZ_TESTS_SIM_MEMORY_H

#include <cstddef>
#include <optional>

#include "tests/sim/counters.h"

namespace sim {

constexpr int NAN_BYTE = 0xff;   /* Repeated, it is NaN in every type. */
constexpr int FENCE_BYTE = 0xfe; /* Huge as a float, and NaN in fp16. */

#ifdef __SANITIZE_ADDRESS__
constexpr bool SANITIZER_WATCHES_FENCES = true;
#else
constexpr bool SANITIZER_WATCHES_FENCES = false;
#endif

size_t page_nbytes();
size_t round_up(size_t nbytes, size_t multiple);

/* Whether a fence still has its bytes. */
bool is_intact(const char *start, const char *end);

enum class Space {
    device,
    pinned,
};

struct Allocation {
    char *data;
    size_t nbytes;
    Space space;
    int gpu;
    bool is_registered = false; /* The program's own pages, which have no fence. */

    bool holds(const void *start, size_t range_nbytes) const;
};

/* Null if there is no room. */
void *allocate(int gpu, Space space, size_t nbytes);
/* Makes the program's memory an allocation. False if a part of it is one already. */
bool register_pinned(int gpu, void *data, size_t nbytes);
void release(const Allocation &allocation);

/* The allocation in or right next to which an address lies. None for pageable memory. */
std::optional<Allocation> find_allocation(const void *address);

/* Dies unless this GPU can reach the whole range: in its own memory, or in pinned memory. */
void require_reachable(int gpu, const void *start, size_t nbytes, const char *what);

/* Dies if the kernel that just ran wrote next to one of the GPU's allocations. */
void check_fences(int gpu);

bool holds_memory(int gpu);
void count_one(int gpu, size_t cz_sim_counters::*counter);
void count_many(int gpu, size_t cz_sim_counters::*counter, size_t amount);

/* While one of these lives, its thread may touch the GPU's memory. */
class MemoryAccess {
  public:
    explicit MemoryAccess(int index);
    ~MemoryAccess();
    MemoryAccess(const MemoryAccess &) = delete;
    MemoryAccess &operator=(const MemoryAccess &) = delete;

  private:
    int gpu;
};

} // namespace sim

#endif
