/* Sends and receives in every send mode and call mode (blocking, nonblocking, persistent). */
#include "check.h"

enum { STANDARD, SYNCHRONOUS, BUFFERED, READY, SEND_MODE_COUNT };
static typeof(MPI_Send) *const SEND[] = {MPI_Send, MPI_Ssend, MPI_Bsend, MPI_Rsend};
static typeof(MPI_Isend) *const ISEND[] = {MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Irsend};
static typeof(MPI_Send_init) *const SEND_INIT[] = {MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init, MPI_Rsend_init};

static void attach_buffer(int bytes) { MPI_Buffer_attach(allocate_zeroed(bytes), bytes); }

static void detach_buffer(void) {
    void *buffer;
    int bytes;
    MPI_Buffer_detach(&buffer, &bytes);
    memset(buffer, 0x55, bytes);
    free(buffer);
}

static void check_shift(int distance, int send_mode, int int_count, int send_stride, int receive_stride) {
    int destination = (rank + distance) % size, source = (rank + size - distance) % size;
    MPI_Datatype send_type = create_strided_type(send_stride), receive_type = create_strided_type(receive_stride);
    int *send_buffer = allocate_pattern(int_count, send_stride, rank);
    for (int call_mode = 0; call_mode < 3; call_mode++) {
        SET_STEP("distance %d, send_mode %d, call_mode %d, %d ints, strides %d to %d", distance, send_mode, call_mode,
                 int_count, send_stride, receive_stride);
        int *receive_buffer = allocate_untouched(int_count * receive_stride);
        MPI_Request receive, send = MPI_REQUEST_NULL;
        MPI_Status status;
        MPI_Irecv(receive_buffer, int_count + call_mode, receive_type, source, call_mode, WORLD, &receive);
        if (send_mode == READY) barrier();
        if (call_mode == 0) SEND[send_mode](send_buffer, int_count, send_type, destination, call_mode, WORLD);
        if (call_mode == 1) ISEND[send_mode](send_buffer, int_count, send_type, destination, call_mode, WORLD, &send);
        if (call_mode == 2) {
            SEND_INIT[send_mode](send_buffer, int_count, send_type, destination, call_mode, WORLD, &send);
            MPI_Start(&send);
        }
        wait_request(&send);
        if (call_mode == 2) MPI_Request_free(&send);
        MPI_Wait(&receive, &status);
        CHECK_EQUAL(status.MPI_SOURCE, source);
        CHECK_EQUAL(status.MPI_TAG, call_mode);
        CHECK_EQUAL(get_count(&status, receive_type), int_count);
        CHECK_PATTERN(receive_buffer, int_count, receive_stride, source);
        free(receive_buffer);
    }
    CHECK_PATTERN(send_buffer, int_count, send_stride, rank);
    MPI_Type_free(&send_type), MPI_Type_free(&receive_type), free(send_buffer);
}

CASE(every_send_mode_and_call_mode_to_a_peer_and_to_self) {
    attach_buffer(8 << 20);
    for (int distance = 0; distance < 2; distance++)
        for (int send_mode = 0; send_mode < SEND_MODE_COUNT; send_mode++) {
            FOR_COUNTS(int_count)
                check_shift(distance, send_mode, int_count, 1 + (count_index + send_mode) % 2,
                            1 + (count_index + send_mode) / 2 % 2 * 2);
            detach_buffer(), attach_buffer(8 << 20);
        }
    detach_buffer();
}

CASE(every_small_length_at_every_alignment) {
    static char send_buffer[9000], receive_buffer[9000];
    for (int bytes = 0; bytes < 8400; bytes += bytes < 300 || (bytes + 70) % 1024 < 80 ? 1 : 10) {
        int offset = bytes % 7;
        for (int i = 0; i < bytes; i++) send_buffer[bytes % 5 + i] = rank + i * 3 + bytes;
        memset(receive_buffer, 0x7e, bytes + 8);
        MPI_Sendrecv(send_buffer + bytes % 5, bytes, MPI_BYTE, next, 0, receive_buffer + offset, 8500, MPI_BYTE,
                     previous, 0, WORLD, MPI_STATUS_IGNORE);
        for (int i = -offset; i <= bytes; i++)
            CHECK_EQUAL(receive_buffer[offset + i], i < 0 || i == bytes ? 0x7e : (char)(previous + i * 3 + bytes));
    }
}

CASE(synchronous_send_waits_for_its_receive) {
    FOR_COUNTS(int_count)
        for (int to_self = 0; to_self < 2; to_self++) {
            int *send_buffer = allocate_pattern(int_count, 1, 3);
            int *receive_buffer = allocate_untouched(int_count);
            int source = to_self ? rank : previous;
            MPI_Request send;
            MPI_Issend(send_buffer, int_count, MPI_INT, to_self ? rank : next, 0, WORLD, &send);
            MPI_Probe(source, 0, WORLD, MPI_STATUS_IGNORE);
            barrier();
            for (int i = 0; i < 5; i++) CHECK(!is_complete(&send));
            barrier();
            MPI_Recv(receive_buffer, int_count, MPI_INT, source, 0, WORLD, MPI_STATUS_IGNORE);
            wait_request(&send);
            CHECK_PATTERN(receive_buffer, int_count, 1, 3);
            free(send_buffer), free(receive_buffer);
        }
}

CASE(buffered_send_completes_locally_with_the_minimum_buffer_size) {
    MPI_Datatype strided_type = create_strided_type(3);
    FOR_COUNTS(int_count) {
        attach_buffer(2 * (int_count * sizeof(int) + MPI_BSEND_OVERHEAD));
        int *send_buffer = allocate_pattern(int_count, 3, 1), *receive_buffer = allocate_untouched(int_count);
        MPI_Request send;
        MPI_Bsend(send_buffer, int_count, strided_type, next, 0, WORLD);
        MPI_Ibsend(fill_pattern(send_buffer, int_count, 3, 2), int_count, strided_type, next, 0, WORLD, &send);
        wait_request(&send);
        fill_pattern(send_buffer, int_count, 3, 99);
        barrier();
        for (int seed = 1; seed <= 2; seed++) {
            MPI_Recv(receive_buffer, int_count, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
            CHECK_PATTERN(receive_buffer, int_count, 1, seed);
        }
        detach_buffer(), free(send_buffer), free(receive_buffer);
    }
    MPI_Type_free(&strided_type);
}

CASE(detach_waits_until_the_buffer_has_drained) {
    enum { INT_COUNT = 400000 };
    int *data = rank == 0 ? allocate_pattern(INT_COUNT, 1, 4) : allocate_untouched(INT_COUNT);
    if (rank == 0) {
        attach_buffer(INT_COUNT * sizeof(int) + MPI_BSEND_OVERHEAD);
        MPI_Bsend(data, INT_COUNT, MPI_INT, 1, 0, WORLD);
        detach_buffer();
    }
    if (rank == 1) {
        usleep(20000);
        MPI_Recv(data, INT_COUNT, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK_PATTERN(data, INT_COUNT, 1, 4);
    }
    free(data);
}

CASE(buffer_space_is_released_once_a_message_is_delivered) {
    enum { INT_COUNT = 30000 };
    int *send_buffer = allocate_untouched(INT_COUNT), *receive_buffer = allocate_untouched(INT_COUNT);
    MPI_Request send;
    attach_buffer(2 * (INT_COUNT * sizeof(int) + MPI_BSEND_OVERHEAD));
    MPI_Bsend_init(send_buffer, INT_COUNT, MPI_INT, next, 0, WORLD, &send);
    for (int round = 0; round < 30; round++) {
        fill_pattern(send_buffer, INT_COUNT, 1, round);
        MPI_Start(&send), wait_request(&send);
        MPI_Recv(receive_buffer, INT_COUNT, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK_PATTERN(receive_buffer, INT_COUNT, 1, round);
        MPI_Sendrecv(NULL, 0, MPI_INT, previous, 1, NULL, 0, MPI_INT, next, 1, WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Request_free(&send);
    detach_buffer(), free(send_buffer), free(receive_buffer);
}

CASE(combined_send_and_receive) {
    MPI_Datatype strided_type = create_strided_type(2);
    FOR_COUNTS(int_count) {
        int *data = allocate_pattern(int_count, 2, rank), *receive_buffer = allocate_untouched(int_count);
        MPI_Request request;
        MPI_Sendrecv_replace(data, int_count, strided_type, next, 1, previous, 1, WORLD, MPI_STATUS_IGNORE);
        CHECK_PATTERN(data, int_count, 2, previous);
        MPI_Isendrecv(data, int_count, strided_type, previous, 2, receive_buffer, int_count, MPI_INT, next, 2, WORLD,
                      &request);
        wait_request(&request);
        CHECK_PATTERN(receive_buffer, int_count, 1, rank);
        MPI_Isendrecv_replace(receive_buffer, int_count, MPI_INT, next, 3, previous, 3, WORLD, &request);
        wait_request(&request);
        CHECK_PATTERN(receive_buffer, int_count, 1, previous);
        free(data), free(receive_buffer);
    }
    MPI_Type_free(&strided_type);
}

CASE(null_process_and_null_buffer) {
    int value = 7;
    MPI_Request requests[3];
    MPI_Status statuses[3];
    MPI_Recv_init(&value, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &requests[0]);
    MPI_Send_init(&value, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &requests[1]);
    MPI_Recv_init(NULL, 0, MPI_INT, previous, 0, WORLD, &requests[2]);
    for (int round = 0; round < 2; round++) {
        MPI_Startall(3, requests);
        MPI_Send(NULL, 0, MPI_INT, next, 0, WORLD);
        MPI_Waitall(3, requests, statuses);
        CHECK_EQUAL(statuses[2].MPI_SOURCE, previous);
        CHECK_EQUAL(value, 7);
    }
    for (int i = 0; i < 3; i++) MPI_Request_free(&requests[i]);
}

CASE(blocking_send_buffer_is_reusable_on_return) {
    int *data = allocate_untouched(COUNTS[LENGTH(COUNTS) - 1]);
    FOR_COUNTS(int_count)
        for (int round = 0; round < 4; round++) {
            if (rank == 0) {
                MPI_Send(fill_pattern(data, int_count, 1, round), int_count, MPI_INT, 1, 0, WORLD);
                fill_pattern(data, int_count, 1, 99);
            }
            if (rank != 1) continue;
            if (round == 0) usleep(2000);
            MPI_Recv(data, int_count, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
            CHECK_PATTERN(data, int_count, 1, round);
        }
    free(data);
}

CASE(all_pairs_exchange_many_large_messages_at_once) {
    enum { INT_COUNT = 50021, MESSAGES_PER_PEER = 12 };
    int message_count = size * MESSAGES_PER_PEER;
    int *receive_buffer[message_count];
    int *send_buffer = allocate_pattern(INT_COUNT, 2, rank);
    MPI_Datatype strided_type = create_strided_type(2);
    MPI_Request requests[2 * message_count];
    for (int i = 0; i < message_count; i++)
        MPI_Isend(send_buffer, INT_COUNT, strided_type, i % size, i / size, WORLD, &requests[i]);
    for (int i = message_count - 1; i >= 0; i--)
        MPI_Irecv(receive_buffer[i] = allocate_untouched(INT_COUNT), INT_COUNT, MPI_INT, i % size, i / size, WORLD,
                  &requests[message_count + i]);
    MPI_Waitall(2 * message_count, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < message_count; i++)
        CHECK_PATTERN(receive_buffer[i], INT_COUNT, 1, i % size), free(receive_buffer[i]);
    MPI_Type_free(&strided_type), free(send_buffer);
}

MAIN(MPI_THREAD_SINGLE)
