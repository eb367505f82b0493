/* The simulator must pass the sound version of each scenario, and catch the faulty one. */
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csetjmp>
#include <csignal>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "tests/sim/scenarios/scenarios.h"

extern "C" {
#include <cmocka.h>
}

namespace {

constexpr int N_SEEDS = 4;
constexpr int N_RACE_SEEDS = 16;

struct Outcome {
    bool has_passed;
    std::string messages;
};

[[noreturn]] void run_as_child(const Scenario &scenario, bool is_sound, int seed)
{
    const rlimit no_core_file = {0, 0};
    setrlimit(RLIMIT_CORE, &no_core_file);
    signal(SIGSEGV, SIG_DFL); /* cmocka's handler would go on to the next test. */
    setenv("CZ_SIM_SEED", std::to_string(seed).c_str(), 1);
    scenario.run(is_sound);
    _Exit(EXIT_SUCCESS);
}

/* This process never uses a GPU itself, so it has no threads and may fork. */
Outcome run(const Scenario &scenario, bool is_sound, int seed)
{
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    const pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        dup2(ends[1], STDERR_FILENO);
        run_as_child(scenario, is_sound, seed);
    }
    close(ends[1]);
    std::string messages;
    char piece[4096];
    for (ssize_t nbytes = 0; (nbytes = read(ends[0], piece, sizeof piece)) > 0;)
        messages.append(piece, static_cast<size_t>(nbytes));
    close(ends[0]);
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    return {status == 0, messages};
}

bool is_caught(const Scenario &scenario, int seed)
{
    const Outcome outcome = run(scenario, false, seed);
    if (!outcome.has_passed && outcome.messages.find(scenario.complaint) == std::string::npos)
        fail_msg("seed %d: expected \"%s\" in: %s", seed, scenario.complaint,
                 outcome.messages.c_str());
    return !outcome.has_passed;
}

void test_scenario(void **state)
{
    const auto &scenario = *static_cast<const Scenario *>(*state);
    for (int seed = 1; seed <= (scenario.is_race ? N_RACE_SEEDS : N_SEEDS); seed++) {
        const Outcome outcome = run(scenario, true, seed);
        if (!outcome.has_passed || !outcome.messages.empty())
            fail_msg("seed %d: the sound version failed: %s", seed, outcome.messages.c_str());
    }
    if (!scenario.is_race) {
        assert_true(is_caught(scenario, 1));
        return;
    }
    int n_caught = 0;
    for (int seed = 1; seed <= N_RACE_SEEDS; seed++) {
        const bool caught = is_caught(scenario, seed);
        assert_int_equal(is_caught(scenario, seed), caught); /* A seed repeats. */
        n_caught += caught ? 1 : 0;
    }
    assert_in_range(n_caught, N_RACE_SEEDS / 4, N_RACE_SEEDS);
}

} // namespace

int main()
{
    std::vector<std::vector<Scenario>> groups = {
        kernel_scenarios(), ptx_scenarios(),       runtime_scenarios(), counter_scenarios(),
        cublas_scenarios(), cublas_lt_scenarios(), nccl_scenarios()};
    std::vector<CMUnitTest> tests;
    for (std::vector<Scenario> &group : groups) {
        for (Scenario &scenario : group)
            tests.push_back({scenario.name, test_scenario, nullptr, nullptr, &scenario});
    }
    return _cmocka_run_group_tests("catches", tests.data(), tests.size(), nullptr, nullptr);
}
