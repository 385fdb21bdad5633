/* A small job that uses a datatype and a collective, leaves one message unreceived, and has rank 0 print
 * tandem's performance variables and the environment variables that the arguments name. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_VARIABLES = 64, NAME_BYTES = 128, UNRECEIVED_TAG = 77 };

static MPI_T_pvar_session session;
static MPI_T_pvar_handle handles[MAX_VARIABLES];
static char names[MAX_VARIABLES][NAME_BYTES];
static int variable_count;

static void open_performance_variables(void) {
    int provided, total_count;
    MPI_T_init_thread(MPI_THREAD_SINGLE, &provided);
    MPI_T_pvar_session_create(&session);
    MPI_T_pvar_get_num(&total_count);
    for (int index = 0; index < total_count; index++) {
        int length = NAME_BYTES, count;
        char *name = names[variable_count];
        int status =
            MPI_T_pvar_get_info(index, name, &length, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
        if (status == MPI_SUCCESS && strstr(name, "pml_tandem_"))
            MPI_T_pvar_handle_alloc(session, index, NULL, &handles[variable_count++], &count);
    }
}

int main(int argc, char **argv) {
    int rank, rank_count, sum, sent[200], received[200] = {0};
    MPI_Datatype vector;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
    open_performance_variables();

    for (int i = 0; i < 200; i++) sent[i] = rank + i;
    int next = (rank + 1) % rank_count, previous = (rank + rank_count - 1) % rank_count;
    if (rank == rank_count - 1) MPI_Send(sent, 3, MPI_INT, next, UNRECEIVED_TAG, MPI_COMM_WORLD);
    MPI_Type_vector(100, 1, 2, MPI_INT, &vector);
    MPI_Type_commit(&vector);
    MPI_Sendrecv(sent, 1, vector, next, 0, received, 1, vector, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (received[198] != previous + 198 || received[199] != 0 || sum != rank_count * (rank_count - 1) / 2) return 1;

    for (int i = 0; i < variable_count && rank == 0; i++) {
        unsigned long long value;
        MPI_T_pvar_read(session, handles[i], &value);
        printf("%s %llu\n", names[i], value);
    }
    for (int i = 1; i < argc && rank == 0; i++) printf("%s=%s\n", argv[i], getenv(argv[i]) ? getenv(argv[i]) : "");
    MPI_Type_free(&vector);
    MPI_T_pvar_session_free(&session);
    MPI_T_finalize();
    return MPI_Finalize();
}
