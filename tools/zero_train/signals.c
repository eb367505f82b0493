#include "tools/zero_train/signals.h"

#include <errno.h>
#include <signal.h>
#include <unistd.h>

#include "core/numbers.h"
#include "core/system.h"
#include "tools/zero_train/parent_socket.h"

#define ECHO_MILLISECONDS 300

static cz_signals signals;
static atomic_bool obeys_second_interrupt;

bool cz_signals_note_stop(int number)
{
    static const char notice[] =
        "\nzero_train: stopping; a second Ctrl-C ends the run at once, without saving\n";
    static atomic_llong first_milliseconds;
    const long long now = 1 + (long long)(cz_seconds() * 1000);
    long long first = 0;
    if (!atomic_compare_exchange_strong(&first_milliseconds, &first, now))
        return number == SIGINT && now - first >= ECHO_MILLISECONDS;
    if (number == SIGINT)
        (void)!write(STDERR_FILENO, notice, sizeof notice - 1);
    return false;
}

static void handle(int number)
{
    if (number == SIGUSR1) {
        signals.asked[CZ_SIGNAL_SAVE] = true;
        return;
    }
    const int saved_errno = errno;
    if (!signals.is_training || (obeys_second_interrupt && cz_signals_note_stop(number)))
        cz_parent_socket_abandon(CZ_EXIT_SIGNAL_BASE + number);
    signals.asked[number == SIGINT ? CZ_SIGNAL_INTERRUPT : CZ_SIGNAL_TERMINATE] = true;
    errno = saved_errno;
}

cz_signals *cz_signals_catch(bool hears_terminal)
{
    static const int numbers[] = {SIGTERM, SIGINT, SIGUSR1};
    struct sigaction action = {.sa_handler = handle, .sa_flags = SA_RESTART};
    obeys_second_interrupt = hears_terminal;
    sigemptyset(&action.sa_mask);
    for (size_t i = 0; i < CZ_LENGTH(numbers); i++)
        sigaddset(&action.sa_mask, numbers[i]);
    for (size_t i = 0; i < CZ_LENGTH(numbers); i++)
        sigaction(numbers[i], &action, NULL);
    sigprocmask(SIG_UNBLOCK, &action.sa_mask, NULL);
    return &signals;
}

int cz_exit_status_of(cz_signal request)
{
    return CZ_EXIT_SIGNAL_BASE + (request == CZ_SIGNAL_INTERRUPT ? SIGINT : SIGTERM);
}
