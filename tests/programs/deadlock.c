/* When preloaded into mpirun, deadlocks it at the end of the job, as its PMIx server sometimes does. */
#include <pthread.h>
#include <stddef.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void *lock_mutex(void *unused) { return pthread_mutex_lock(&mutex), NULL; }

int PMIx_server_finalize(void) {
    pthread_t thread;
    lock_mutex(NULL), pthread_create(&thread, NULL, lock_mutex, NULL);
    return pthread_join(thread, NULL);
}
