/* Starts and finalizes MPI many times through Sessions. */
#include "check.h"

int main(void) {
    for (int i = 0; i < get_parameter("START_COUNT", 1); i++) {
        MPI_Session session;
        MPI_Group group;
        MPI_Comm comm;
        SET_STEP("start %d", i);
        MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
        MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
        MPI_Comm_create_from_group(group, "restart", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
        init_ring_ranks(comm);
        check_communicator(comm, 100);
        MPI_Comm_free(&comm), MPI_Group_free(&group);
        MPI_Session_finalize(&session);
    }
}
