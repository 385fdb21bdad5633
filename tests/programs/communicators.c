/* Every communicator constructor, and the release of communicators. */
#include "collective.h"

static void check_and_free_comm(MPI_Comm comm) {
    if (comm == MPI_COMM_NULL) return;
    check_communicator(comm, 3), check_communicator(comm, 20000);
    MPI_Comm_free(&comm);
}

CASE(every_constructor) {
    MPI_Comm comm;
    MPI_Group world, subgroup;
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 2, (int[]){size - 1, 0}, &subgroup);
    MPI_Comm_create(WORLD, subgroup, &comm), check_and_free_comm(comm);
    if (rank == 0 || rank == size - 1) MPI_Comm_create_group(WORLD, subgroup, 5, &comm), check_and_free_comm(comm);
    MPI_Comm_split(WORLD, rank ? 1 : MPI_UNDEFINED, -rank, &comm), check_and_free_comm(comm);
    MPI_Comm_split(WORLD, rank, 0, &comm), check_and_free_comm(comm);
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &comm), check_and_free_comm(comm);
    MPI_Dist_graph_create(WORLD, 1, &rank, (int[]){1}, &next, (int[]){1}, MPI_INFO_NULL, 1, &comm);
    check_and_free_comm(comm);
    Group grid = create_cartesian_group(WORLD, 2, (int[]){1, size}, (int[]){0, 1});
    MPI_Cart_sub(grid.comm, (int[]){0, 1}, &comm), check_and_free_comm(comm), check_and_free_comm(grid.comm);
    check_and_free_comm(duplicate_comm(MPI_COMM_SELF));
    MPI_Group_free(&world), MPI_Group_free(&subgroup);
}

CASE(info_assertions_change_no_result) {
    const char *keys[] = {"mpi_assert_no_any_tag", "mpi_assert_no_any_source", "mpi_assert_exact_length",
                          "mpi_assert_allow_overtaking"};
    MPI_Info info;
    MPI_Comm comm;
    MPI_Info_create(&info);
    for (int i = 0; i < LENGTH(keys); i++) MPI_Info_set(info, keys[i], "true");
    MPI_Comm_dup_with_info(WORLD, info, &comm), MPI_Info_free(&info);
    Group group = describe_group(comm, 0);
    run_calls(&group, BARRIER, 500, 1);
    check_and_free_comm(comm);
}

CASE(nonblocking_duplicates_overlap_each_other_and_other_collectives) {
    enum { COMM_COUNT = 6 };
    MPI_Comm parents[] = {duplicate_comm(WORLD), duplicate_comm(WORLD)}, copies[COMM_COUNT];
    MPI_Request requests[COMM_COUNT];
    for (int i = 0; i < COMM_COUNT; i++) MPI_Comm_idup(parents[i % 2], &copies[i], &requests[i]);
    check_communicator(WORLD, 100);
    MPI_Waitall(COMM_COUNT, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < COMM_COUNT; i++) check_and_free_comm(copies[i]);
    check_and_free_comm(parents[0]), check_and_free_comm(parents[1]);
}

CASE(intercommunicators_duplicate_split_and_merge) {
    Group intercomm_group = create_intercomm_group(WORLD, size / 2);
    MPI_Comm derived_comms[3], merged;
    MPI_Request request;
    MPI_Comm_dup(intercomm_group.comm, &derived_comms[0]);
    MPI_Comm_idup(intercomm_group.comm, &derived_comms[1], &request), wait_request(&request);
    MPI_Comm_split(intercomm_group.comm, 0, -rank, &derived_comms[2]);
    for (int i = 0; i < LENGTH(derived_comms); i++) {
        Group group = describe_group(derived_comms[i], intercomm_group.side);
        run_calls(&group, BARRIER, 100, 1);
        MPI_Intercomm_merge(derived_comms[i], i ? !intercomm_group.side : 0, &merged), check_and_free_comm(merged);
        MPI_Comm_free(&derived_comms[i]);
    }
    MPI_Comm_free(&intercomm_group.comm);
}

/* Sibling communicators get the same context id, and each makes enough calls to create a UCC team or a shared-memory
 * segment. */
CASE(row_and_column_communicators_set_up_concurrently) {
    MPI_Comm rows, columns;
    MPI_Comm_split(WORLD, rank / 2, 0, &rows), MPI_Comm_split(WORLD, rank % 2, 0, &columns);
    for (int i = 0; i < 150; i++)
        check_communicator(rows, 1 + i), check_communicator(columns, 1 + i), check_communicator(WORLD, 1);
    check_and_free_comm(rows), check_and_free_comm(columns);
}

CASE(root_may_free_a_communicator_that_others_are_still_reading) {
    for (int round = 0; round < 12; round++) {
        MPI_Comm comm = duplicate_comm(WORLD), subgroup_comm;
        int int_count = COUNTS[round];
        int *data = rank == 0 ? allocate_pattern(int_count, 1, round) : allocate_untouched(int_count);
        MPI_Comm_split(WORLD, rank == size - 1, 0, &subgroup_comm);
        for (int i = 0; i < 80; i++) MPI_Barrier(comm);
        if (rank == size - 1) usleep(3000);
        MPI_Bcast(data, int_count, MPI_INT, 0, comm);
        MPI_Comm_free(&comm);
        comm = duplicate_comm(subgroup_comm);
        for (int i = 0; i < 80; i++) check_communicator(comm, 4);
        CHECK_PATTERN(data, int_count, 1, round);
        MPI_Comm_free(&comm), MPI_Comm_free(&subgroup_comm), free(data);
    }
}

CASE(many_communicators_with_interleaved_collectives) {
    enum { COMM_COUNT = 150 };
    MPI_Comm comms[COMM_COUNT];
    for (int i = 0; i < COMM_COUNT; i++) comms[i] = duplicate_comm(WORLD);
    for (int round = 0; round < 40; round++)
        for (int i = 0, sum; i < COMM_COUNT; i++) {
            MPI_Allreduce(&i, &sum, 1, MPI_INT, MPI_SUM, comms[i]);
            CHECK_EQUAL(sum, i * size);
        }
    for (int i = 0; i < COMM_COUNT; i++) MPI_Comm_free(&comms[i]);
}

NAMED_CASE(many_live_communicators) {
    int comm_count = get_parameter("COMMUNICATORS", 10000);
    MPI_Comm *comms = allocate_zeroed(comm_count * sizeof *comms);
    for (int i = 0; i < comm_count; i++) comms[i] = duplicate_comm(WORLD);
    for (int i = comm_count - 1; i >= 0; i--) check_communicator(comms[i], 1 + i % 3);
    for (int i = 0; i < comm_count; i++) MPI_Comm_free(&comms[i]);
    free(comms);
}

static int delete_callback_count;

static int run_delete_callback(MPI_Comm deleted_comm, int keyval, void *attribute_comm, void *state) {
    Group world = describe_group(WORLD, 0);
    run_calls(&world, BARRIER, 2000, 1);
    check_and_free_comm(duplicate_comm(WORLD)), check_and_free_comm(attribute_comm);
    return delete_callback_count++, MPI_SUCCESS;
}

CASE(finalize_runs_callbacks_and_tolerates_leaked_objects) {
    static int unreceived[50000];
    MPI_Request request;
    MPI_Comm leaked = duplicate_comm(WORLD);
    int keyval;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, run_delete_callback, &keyval, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, keyval, duplicate_comm(WORLD));
    for (int i = 0; i < 80; i++) check_communicator(leaked, 2);
    MPI_Send_init(unreceived, 5, create_strided_type(2), next, 0, leaked, &request);
    MPI_Bcast_init(unreceived, 5, create_strided_type(3), 0, leaked, MPI_INFO_NULL, &request);
    MPI_Irecv(unreceived, 5, create_strided_type(4), previous, 1, leaked, &request);
    MPI_Send(unreceived + 100, 1, MPI_INT, next, 2, leaked);
}

/* Rank 0 calls MPI_Finalize immediately, which must then deliver its pending sends. */
static void leave_sends_pending(void) {
    enum { INT_COUNT = 200000, SMALL_MESSAGE_COUNT = 3000 };
    int *data = rank == 0 ? allocate_pattern(INT_COUNT, 1, 1) : allocate_untouched(INT_COUNT);
    MPI_Request request;
    if (rank == 0) {
        int bytes = 2 * INT_COUNT * sizeof(int);
        MPI_Buffer_attach(allocate_zeroed(bytes), bytes);
        MPI_Bsend(data, INT_COUNT, MPI_INT, 1, 0, WORLD);
        MPI_Isend(data, INT_COUNT, MPI_INT, 1, 0, WORLD, &request), MPI_Request_free(&request);
        for (int i = 0; i < SMALL_MESSAGE_COUNT; i++)
            MPI_Isend(data + i, 1, MPI_INT, 1, 0, WORLD, &request), MPI_Request_free(&request);
    } else if (rank == 1) {
        usleep(50000);
        for (int i = 0; i < 2; i++) {
            MPI_Recv(fill_pattern(data, INT_COUNT, 1, 0), INT_COUNT, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
            CHECK_PATTERN(data, INT_COUNT, 1, 1);
        }
        for (int i = 0; i < SMALL_MESSAGE_COUNT; i++) {
            MPI_Recv(data, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
            CHECK_EQUAL(data[0], compute_pattern(1, i));
        }
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    init_ring_ranks(WORLD);
    run_cases(argc, argv, barrier);
    if (argc > 1) leave_sends_pending();
    MPI_Finalize();
    CHECK_EQUAL(delete_callback_count, argc == 1);
}
