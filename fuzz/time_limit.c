// libFuzzer's own limit is on the clock, which says little on a busy machine. This makes the soft
// limit on CPU time end a run in the same way, with its statistics.
#include <signal.h>

static void ask_to_stop(int number) {
    (void)number;
    (void)raise(SIGUSR1);
}

__attribute__((constructor)) static void stop_at_the_limit(void) {
    (void)sigaction(SIGXCPU, &(struct sigaction){.sa_handler = ask_to_stop, .sa_flags = SA_RESTART},
                    0);
}
