/* The Sessions model, with and without MPI_Init. Each case initializes and finalizes MPI itself. */
#include "collective.h"
#include <dlfcn.h>

static MPI_Session open_session(void) {
    MPI_Session session;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    return session;
}

/* Creates a communicator of the process set's ranks from `first_rank` on, in reverse order. Returns MPI_COMM_NULL on
 * lower ranks. */
static MPI_Comm create_comm_from_pset(MPI_Session session, const char *pset_name, int first_rank, const char *tag) {
    MPI_Group pset_group, subgroup;
    MPI_Comm comm = MPI_COMM_NULL;
    int pset_rank, pset_size;
    MPI_Group_from_session_pset(session, pset_name, &pset_group);
    MPI_Group_rank(pset_group, &pset_rank), MPI_Group_size(pset_group, &pset_size);
    MPI_Group_range_incl(pset_group, 1, (int[][3]){{pset_size - 1, first_rank, -1}}, &subgroup);
    if (pset_rank >= first_rank) MPI_Comm_create_from_group(subgroup, tag, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Group_free(&pset_group), MPI_Group_free(&subgroup);
    return comm;
}

static void check_and_free_comm(MPI_Comm comm) {
    if (comm == MPI_COMM_NULL) return;
    Group group = describe_group(comm, 0);
    run_calls(&group, BARRIER, 100, 1);
    for (int i = 0; i < 80; i++) check_communicator(comm, i ? 2 : 50000);
    MPI_Comm_free(&comm);
}

/* The keyval of `collective.h` becomes invalid when MPI is finalized, so it is freed first. */
static void close_last_session(MPI_Session *session) {
    MPI_Type_free_keyval(&call_keyval);
    MPI_Session_finalize(session);
}

NAMED_CASE(local_context_ids_differ_between_ranks) {
    MPI_Session session = open_session();
    MPI_Comm subgroup_comm = create_comm_from_pset(session, "mpi://WORLD", 1, "subgroup");
    MPI_Comm self = create_comm_from_pset(session, "mpi://SELF", 0, "self");
    MPI_Comm first = create_comm_from_pset(session, "mpi://WORLD", 0, "first");
    MPI_Comm second = create_comm_from_pset(session, "mpi://WORLD", 0, "second");
    init_ring_ranks(first);
    MPI_Comm comms[] = {first, second, duplicate_comm(first), duplicate_comm(second), MPI_COMM_NULL, MPI_COMM_NULL};
    MPI_Request sends[LENGTH(comms)];
    MPI_Comm_split(first, 0, 0, &comms[4]);
    MPI_Comm_idup(comms[2], &comms[5], sends), wait_request(sends);
    int values[] = {0, 1, 2, 3, 4, 5}, value;
    for (int i = 0; i < LENGTH(comms); i++) MPI_Isend(&values[i], 1, MPI_INT, next, 0, comms[i], &sends[i]);
    for (int i = LENGTH(comms) - 1; i >= 0; i--) {
        MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comms[i], MPI_STATUS_IGNORE);
        CHECK_EQUAL(value, i);
    }
    MPI_Waitall(LENGTH(comms), sends, MPI_STATUSES_IGNORE);
    for (int i = 0; i < LENGTH(comms); i++) check_and_free_comm(comms[i]);
    check_and_free_comm(subgroup_comm), check_and_free_comm(self);
    close_last_session(&session);
}

/* Open MPI derives a duplicate's context id from its parent's, up to a maximum depth and number of siblings. */
NAMED_CASE(deep_and_wide_trees_of_duplicates_match_separately) {
    enum { MAX_DEPTH = 12, COMM_COUNT = 300 };
    MPI_Session session = open_session();
    MPI_Comm comms[COMM_COUNT] = {create_comm_from_pset(session, "mpi://WORLD", 0, "ancestor")};
    init_ring_ranks(comms[0]);
    for (int i = 1; i < COMM_COUNT; i++)
        comms[i] = duplicate_comm(comms[i < MAX_DEPTH ? i - 1 : i < 2 * MAX_DEPTH ? i - MAX_DEPTH : 1]);
    for (int i = 0; i < COMM_COUNT; i++) MPI_Send(&i, 1, MPI_INT, next, 0, comms[i]);
    for (int i = COMM_COUNT - 1, value; i >= 0; i--) {
        MPI_Recv(&value, 1, MPI_INT, previous, 0, comms[i], MPI_STATUS_IGNORE);
        CHECK_EQUAL(value, i);
    }
    for (int i = COMM_COUNT - 1; i > 0; i--) MPI_Comm_free(&comms[i]);
    check_and_free_comm(comms[0]);
    close_last_session(&session);
}

NAMED_CASE(intercommunicator_from_groups) {
    MPI_Session session = open_session();
    MPI_Group world_group, sides[2];
    MPI_Comm intercomm, merged;
    MPI_Group_from_session_pset(session, "mpi://WORLD", &world_group);
    MPI_Group_rank(world_group, &rank);
    MPI_Group_incl(world_group, 1, (int[]){0}, &sides[0]), MPI_Group_excl(world_group, 1, (int[]){0}, &sides[1]);
    MPI_Intercomm_create_from_groups(sides[rank > 0], 0, sides[rank == 0], 0, "sides", MPI_INFO_NULL,
                                     MPI_ERRORS_ARE_FATAL, &intercomm);
    Group group = describe_group(intercomm, rank > 0);
    run_calls(&group, BARRIER, 100, 1);
    MPI_Intercomm_merge(intercomm, rank > 0, &merged), check_and_free_comm(merged), MPI_Comm_free(&intercomm);
    MPI_Group_free(&world_group), MPI_Group_free(&sides[0]), MPI_Group_free(&sides[1]);
    close_last_session(&session);
}

NAMED_CASE(one_session_outlives_another) {
    MPI_Session first_session = open_session(), second_session = open_session();
    MPI_Comm second_comm = create_comm_from_pset(second_session, "mpi://WORLD", 0, "late");
    check_and_free_comm(create_comm_from_pset(first_session, "mpi://WORLD", 0, "early"));
    MPI_Session_finalize(&first_session);
    check_and_free_comm(second_comm);
    close_last_session(&second_session);
}

NAMED_CASE(session_opens_before_the_world_and_closes_after_it) {
    MPI_Session session = open_session();
    MPI_Comm early_comm = create_comm_from_pset(session, "mpi://WORLD", 0, "before");
    check_communicator(early_comm, 5);
    MPI_Init(NULL, NULL);
    check_and_free_comm(duplicate_comm(WORLD)), check_and_free_comm(early_comm);
    MPI_Finalize();
    check_and_free_comm(create_comm_from_pset(session, "mpi://WORLD", 0, "after"));
    close_last_session(&session);
}

NAMED_CASE(session_inside_the_world) {
    MPI_Init(NULL, NULL);
    MPI_Session session = open_session();
    check_and_free_comm(create_comm_from_pset(session, "mpi://WORLD", 0, "inside"));
    MPI_Session_finalize(&session);
    check_and_free_comm(duplicate_comm(WORLD));
    MPI_Finalize();
}

/* If the socket closes before the PMIx server has handled the finalize message, the server treats the rank as failed
 * (docs/limits.md). */
int shutdown(int socket, int how) {
    if (get_parameter("LINGER", 0)) usleep(300000);
    return ((int (*)(int, int))dlsym(RTLD_NEXT, "shutdown"))(socket, how);
}

/* Open MPI calls this when the last session is finalized. With LINGER, rank 1 is still finalizing when the others
 * initialize again. */
int PMIx_Finalize(const void *info, size_t count) {
    if (get_parameter("LINGER", 0) && get_parameter("PMIX_RANK", 0) == 1) usleep(300000);
    return ((int (*)(const void *, size_t))dlsym(RTLD_NEXT, "PMIx_Finalize"))(info, count);
}

NAMED_CASE(mpi_reinitializes_after_its_last_session) {
    for (int i = 0; i < 3; i++) {
        MPI_Session session = open_session();
        check_and_free_comm(
            create_comm_from_pset(session, "mpi://WORLD", 0, (const char *[]){"one", "two", "three"}[i]));
        close_last_session(&session);
    }
}

static void do_nothing(void) {}

int main(int argc, char **argv) { run_cases(argc, argv, do_nothing); }
