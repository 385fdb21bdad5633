/* When preloaded into mpirun, makes two of its threads wait on futexes for seven seconds after SIGWINCH. mpirun
 * replaces the handlers of most other signals, to forward them to the ranks. */
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static sem_t never_posted;

static void *wait_forever(void *unused) {
    sigset_t all_signals;
    sigfillset(&all_signals), pthread_sigmask(SIG_BLOCK, &all_signals, NULL);
    return sem_wait(&never_posted), NULL;
}

/* The handler may interrupt malloc, so it must not create a thread. */
static void pause_launcher(int signal_number) {
    int saved_errno = errno;
    struct timespec deadline = {.tv_sec = time(NULL) + 7};
    while (sem_timedwait(&never_posted, &deadline) && errno == EINTR) {
    }
    if (write(STDERR_FILENO, "resumed\n", 8) != 8) _exit(1);
    errno = saved_errno;
}

/* `tandem` loads this library too, and must have only one thread when it forks. */
__attribute__((constructor)) static void install_handler(void) {
    pthread_t thread;
    if (strcmp(program_invocation_short_name, "prterun")) return;
    sem_init(&never_posted, 0, 0), pthread_create(&thread, NULL, wait_forever, NULL);
    signal(SIGWINCH, pause_launcher);
}
