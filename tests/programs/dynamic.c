/* Dynamic processes: MPI_Comm_spawn, MPI_Comm_connect and MPI_Comm_accept. */
#include "collective.h"

static char *program_path;

/* Checks messages between all pairs and every collective, then the collectives on the merged communicator. */
static void check_intercomm(MPI_Comm intercomm, int side) {
    enum { INT_COUNT = 70000 };
    Group group = describe_group(intercomm, side);
    MPI_Request sends[MAX_PEERS];
    MPI_Status status;
    MPI_Comm merged;
    MPI_Datatype strided_type = create_strided_type(2);
    int *send_buffer = allocate_pattern(INT_COUNT, 2, 100 * side + group.rank);
    int *receive_buffer = allocate_untouched(INT_COUNT);
    for (int peer = 0; peer < group.remote_size; peer++)
        MPI_Isend(send_buffer, INT_COUNT, strided_type, peer, 0, intercomm, &sends[peer]);
    for (int peer = 0; peer < group.remote_size; peer++) {
        MPI_Recv(receive_buffer, INT_COUNT, MPI_INT, MPI_ANY_SOURCE, 0, intercomm, &status);
        CHECK_PATTERN(receive_buffer, INT_COUNT, 1, 100 * !side + status.MPI_SOURCE);
    }
    MPI_Waitall(group.remote_size, sends, MPI_STATUSES_IGNORE);
    run_calls(&group, BARRIER, 3000, 1);
    MPI_Intercomm_merge(intercomm, side, &merged);
    group = describe_group(merged, 0);
    run_calls(&group, BARRIER, 3000, 2);
    for (int i = 0; i < 80; i++) check_communicator(merged, 3);
    MPI_Comm_free(&merged), MPI_Comm_disconnect(&intercomm);
    MPI_Type_free(&strided_type), free(send_buffer), free(receive_buffer);
}

static MPI_Comm spawn_children(int child_count, MPI_Comm parents) {
    MPI_Comm intercomm;
    MPI_Comm_spawn(program_path, MPI_ARGV_NULL, child_count, MPI_INFO_NULL, 0, parents, &intercomm,
                   MPI_ERRCODES_IGNORE);
    return intercomm;
}

CASE(spawn_twice) {
    check_intercomm(spawn_children(2, WORLD), 0);
    check_communicator(WORLD, 10);
    if (rank == size - 1) check_intercomm(spawn_children(1, MPI_COMM_SELF), 0);
}

CASE(connect_and_accept) {
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm local_comm, intercomm;
    if (size == 1) return;
    MPI_Comm_split(WORLD, rank % 2, 0, &local_comm);
    if (rank == 0) MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Bcast(port, sizeof port, MPI_CHAR, 0, WORLD);
    (rank % 2 ? MPI_Comm_connect : MPI_Comm_accept)(port, MPI_INFO_NULL, 0, local_comm, &intercomm);
    check_intercomm(intercomm, rank % 2);
    if (rank == 0) MPI_Close_port(port);
    MPI_Comm_free(&local_comm);
}

enum { ONE_MESSAGE_INT_COUNT = 500 };

/* The child sends one message and finalizes. */
static MPI_Comm spawn_sender(char *mode) {
    MPI_Comm child;
    MPI_Comm_spawn(program_path, (char *[]){mode, NULL}, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &child,
                   MPI_ERRCODES_IGNORE);
    return child;
}

static void receive_from_child(MPI_Comm child) {
    int *buffer = allocate_untouched(ONE_MESSAGE_INT_COUNT);
    MPI_Recv(buffer, ONE_MESSAGE_INT_COUNT, MPI_INT, 0, 0, child, MPI_STATUS_IGNORE);
    CHECK_PATTERN(buffer, ONE_MESSAGE_INT_COUNT, 1, 5);
    free(buffer);
}

NAMED_CASE(receive_after_child_exits) {
    MPI_Comm child = spawn_sender("exit");
    wait_for_flag_file("finalized");
    /* Lets the launcher discard the child's job. */
    sleep(2);
    receive_from_child(child);
}

/* Counts this process's sockets and its mappings of tandem's segments. */
static long count_connections(void) {
    char command[200];
    long count;
    snprintf(command, sizeof command, "(cat /proc/%1$d/maps; ls -l /proc/%1$d/fd) | grep -c 'memfd:tandem\\|socket:'",
             getpid());
    FILE *output = popen(command, "r");
    CHECK_EQUAL(fscanf(output, "%ld", &count), 1);
    pclose(output);
    return count;
}

NAMED_CASE(disconnect_releases_connections) {
    long baseline = 0;
    for (int i = 0; i < 5; i++) {
        MPI_Comm child = spawn_sender("disconnect");
        receive_from_child(child);
        MPI_Comm_disconnect(&child);
        if (i == 0) baseline = count_connections();
    }
    /* The last child may still be closing its side. */
    int found, attempt_count = 0;
    while (count_connections() > baseline) {
        CHECK_AT_MOST(++attempt_count, 200);
        for (int i = 0; i < 20000; i++) MPI_Iprobe(MPI_ANY_SOURCE, 0, WORLD, &found, MPI_STATUS_IGNORE);
        usleep(20000);
    }
}

int main(int argc, char **argv) {
    MPI_Comm parent;
    program_path = argv[0];
    MPI_Init(&argc, &argv);
    init_ring_ranks(WORLD);
    MPI_Comm_get_parent(&parent);
    if (parent == MPI_COMM_NULL) run_cases(argc, argv, barrier);
    else if (argc == 1) check_intercomm(parent, 1), check_communicator(WORLD, 10);
    else {
        MPI_Send(allocate_pattern(ONE_MESSAGE_INT_COUNT, 1, 5), ONE_MESSAGE_INT_COUNT, MPI_INT, 0, 0, parent);
        if (!strcmp(argv[1], "disconnect")) MPI_Comm_disconnect(&parent);
        MPI_Finalize(), create_flag_file("finalized");
        return 0;
    }
    return MPI_Finalize();
}
