/* Message matching: order, wildcards, probes and cancellation. */
#include "collective.h"

static int receive_int(int source, int tag, MPI_Comm comm) {
    int value;
    MPI_Recv(&value, 1, MPI_INT, source, tag, comm, MPI_STATUS_IGNORE);
    return value;
}

static bool probe_message(int source, int tag) {
    int found;
    MPI_Iprobe(source, tag, WORLD, &found, MPI_STATUS_IGNORE);
    return found;
}

static bool wait_and_test_cancelled(MPI_Request *request) {
    int cancelled;
    MPI_Status status;
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    return cancelled;
}

/* This case runs first, so that the connection to each peer is set up while its messages are in flight. */
CASE(small_messages_do_not_overtake_large_ones) {
    enum { MESSAGE_COUNT = 150 };
    MPI_Datatype strided_type = create_strided_type(2);
    int *send_buffer[MESSAGE_COUNT];
    int *receive_buffer = allocate_untouched(COUNTS[LENGTH(COUNTS) - 1]);
    int received_counts[size];
    MPI_Request sends[MESSAGE_COUNT];
    for (int receive_late = 0; receive_late < 2; receive_late++) {
        for (int i = 0; i < MESSAGE_COUNT; i++) {
            int int_count = COUNTS[i * 5 % (i % 30 ? 10 : 12)] + (i % 30 ? 0 : 200000), stride = 1 + i % 2;
            (i % 7 ? MPI_Isend : MPI_Issend)(send_buffer[i] = allocate_pattern(int_count, stride, i), int_count,
                                             stride == 1 ? MPI_INT : strided_type, rank / 2, i, WORLD, &sends[i]);
        }
        if (receive_late) barrier();
        memset(received_counts, 0, sizeof received_counts);
        for (int remaining = MESSAGE_COUNT * MAX(0, MIN(2, size - 2 * rank)); remaining > 0; remaining--) {
            MPI_Status status;
            MPI_Recv(receive_buffer, COUNTS[LENGTH(COUNTS) - 1], MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
            CHECK_EQUAL(status.MPI_TAG, received_counts[status.MPI_SOURCE]++);
            for (int i = 0, int_count = get_count(&status, MPI_INT); i < int_count; i++)
                CHECK_EQUAL(receive_buffer[i], compute_pattern(status.MPI_TAG, i));
        }
        MPI_Waitall(MESSAGE_COUNT, sends, MPI_STATUSES_IGNORE);
        for (int i = 0; i < MESSAGE_COUNT; i++) free(send_buffer[i]);
        barrier();
    }
    MPI_Type_free(&strided_type), free(receive_buffer);
}

CASE(receives_match_in_posting_order_regardless_of_wildcards) {
    enum { MESSAGE_COUNT = 64 };
    for (int unexpected = 0; unexpected < 2; unexpected++) {
        int receive_buffer[MESSAGE_COUNT], send_buffer[MESSAGE_COUNT];
        MPI_Request requests[2 * MESSAGE_COUNT];
        Rng rng = {unexpected};
        for (int phase = 0; phase < 2; phase++, barrier())
            for (int i = 0; i < MESSAGE_COUNT; i++)
                if (phase == unexpected)
                    MPI_Irecv(&receive_buffer[i], 1, MPI_INT, random_one_in(&rng, 2) ? previous : MPI_ANY_SOURCE,
                              random_one_in(&rng, 2) ? 9 : MPI_ANY_TAG, WORLD, &requests[i]);
                else {
                    send_buffer[i] = i;
                    MPI_Isend(&send_buffer[i], 1, MPI_INT, next, 9, WORLD, &requests[MESSAGE_COUNT + i]);
                }
        MPI_Waitall(2 * MESSAGE_COUNT, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < MESSAGE_COUNT; i++) CHECK_EQUAL(receive_buffer[i], i);
    }
}

CASE(every_tag_bit_is_matched) {
    int *max_tag, found, tags[100], tag_count = 0;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &max_tag, &found);
    CHECK_RELATION(*max_tag, >=, 8388607);
    for (long bit = 1; bit <= *max_tag; bit *= 2) tags[tag_count++] = bit, tags[tag_count++] = *max_tag - bit;
    tags[tag_count++] = 0, tags[tag_count++] = *max_tag;
    MPI_Request sends[tag_count];
    for (int i = 0; i < tag_count; i++) MPI_Isend(&tags[i], 1, MPI_INT, next, tags[i], WORLD, &sends[i]);
    for (int i = tag_count - 1; i >= tag_count / 2; i--) CHECK_EQUAL(receive_int(previous, tags[i], WORLD), tags[i]);
    for (int i = 0; i < tag_count / 2; i++) {
        MPI_Status status;
        MPI_Recv(&found, 1, MPI_INT, previous, MPI_ANY_TAG, WORLD, &status);
        CHECK_EQUAL(status.MPI_TAG, found);
    }
    MPI_Waitall(tag_count, sends, MPI_STATUSES_IGNORE);
}

CASE(probe_returns_the_status_without_receiving) {
    FOR_COUNTS(int_count) {
        int *send_buffer = allocate_pattern(int_count, 1, rank), *receive_buffer = allocate_untouched(int_count);
        MPI_Request send;
        MPI_Status status;
        MPI_Isend(send_buffer, int_count, MPI_INT, next, int_count, WORLD, &send);
        while (!probe_message(MPI_ANY_SOURCE, int_count)) {
        }
        CHECK(!probe_message(previous, int_count + 1000000));
        MPI_Probe(previous, MPI_ANY_TAG, WORLD, &status);
        CHECK_EQUAL(status.MPI_TAG, int_count);
        CHECK_EQUAL(get_count(&status, MPI_INT), int_count);
        MPI_Recv(receive_buffer, int_count, MPI_INT, status.MPI_SOURCE, int_count, WORLD, MPI_STATUS_IGNORE);
        CHECK(!probe_message(previous, int_count));
        wait_request(&send);
        CHECK_PATTERN(receive_buffer, int_count, 1, previous);
        free(send_buffer), free(receive_buffer);
    }
}

/* The probe finds its message in the fastbox of the latest sender. Another arrives before the receive. */
NAMED_CASE(wildcard_receive_gets_the_probed_message) {
    for (int other = 0; other <= 2; other += 2) {
        char flags[3][32];
        for (int i = 0; i < 3; i++) sprintf(flags[i], "probe-%d-%d", other, i);
        MPI_Request send = MPI_REQUEST_NULL;
        for (int i = 0; i < 200 && rank < 2; i++)
            if (rank == 1) MPI_Ssend(&rank, 1, MPI_INT, 0, 1, WORLD);
            else receive_int(1, 1, WORLD);
        if (rank == 1) MPI_Send(&rank, 1, MPI_INT, 0, 2, WORLD), create_flag_file(flags[0]);
        if (rank == 0) {
            wait_for_flag_file(flags[0]);
            while (!probe_message(MPI_ANY_SOURCE, 2)) {
            }
            create_flag_file(flags[1]);
        }
        wait_for_flag_file(flags[1]);
        if (rank == other) MPI_Isend(&rank, 1, MPI_INT, 0, 2, WORLD, &send), create_flag_file(flags[2]);
        wait_for_flag_file(flags[2]);
        if (rank == 0) {
            CHECK(!probe_message(other, 3));
            CHECK_EQUAL(receive_int(MPI_ANY_SOURCE, 2, WORLD), 1);
            CHECK_EQUAL(receive_int(MPI_ANY_SOURCE, 2, WORLD), other);
        }
        wait_request(&send), barrier();
    }
}

/* Rank 0 fills the queue to rank 1, and then only starts further sends. */
NAMED_CASE(starting_sends_advances_queued_ones) {
    enum { QUEUED_COUNT = 5000, MAX_COUNT = 100000 };
    static MPI_Request sends[MAX_COUNT];
    int count = 0;
    if (rank == 0) {
        for (; count < QUEUED_COUNT || access("received", F_OK); count++) {
            CHECK_AT_MOST(count, MAX_COUNT - 1);
            MPI_Isend(&rank, 1, MPI_INT, 1, 0, WORLD, &sends[count]);
            if (count == QUEUED_COUNT) create_flag_file("queued");
            if (count > QUEUED_COUNT) usleep(100);
        }
        MPI_Waitall(count, sends, MPI_STATUSES_IGNORE), MPI_Send(&count, 1, MPI_INT, 1, 1, WORLD);
    } else {
        wait_for_flag_file("queued");
        for (int i = 0; i < QUEUED_COUNT; i++) receive_int(0, 0, WORLD);
        create_flag_file("received");
        for (count = receive_int(0, 1, WORLD); count > QUEUED_COUNT; count--) receive_int(0, 0, WORLD);
    }
}

CASE(matched_probe_removes_its_message_from_matching) {
    MPI_Datatype strided_type = create_strided_type(2);
    FOR_COUNTS(int_count)
        for (int from_self = 0; from_self < 2; from_self++) {
            MPI_Comm comm = duplicate_comm(WORLD);
            int *send_buffer[3], *receive_buffer[3], found = 0, destination = from_self ? rank : next;
            MPI_Request requests[5];
            MPI_Message first, second;
            MPI_Status status;
            for (int i = 0; i < 3; i++) {
                receive_buffer[i] = allocate_untouched(2 * int_count);
                (i ? MPI_Isend : MPI_Issend)(send_buffer[i] = allocate_pattern(int_count, 1, i), int_count, MPI_INT,
                                             destination, 4, comm, &requests[i]);
            }
            while (!found) MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &found, &first, &status);
            CHECK_EQUAL(get_count(&status, MPI_INT), int_count);
            MPI_Mprobe(status.MPI_SOURCE, 4, comm, &second, MPI_STATUS_IGNORE);
            MPI_Irecv(receive_buffer[2], int_count, strided_type, MPI_ANY_SOURCE, 4, comm, &requests[3]);
            MPI_Imrecv(receive_buffer[1], int_count, strided_type, &second, &requests[4]);
            first = MPI_Message_f2c(MPI_Message_c2f(first));
            MPI_Mrecv(receive_buffer[0], int_count, strided_type, &first, &status);
            CHECK(first == MPI_MESSAGE_NULL && second == MPI_MESSAGE_NULL);
            CHECK_EQUAL(status.MPI_SOURCE, from_self ? rank : previous);
            CHECK_EQUAL(status.MPI_TAG, 4);
            MPI_Waitall(5, requests, MPI_STATUSES_IGNORE);
            for (int i = 0; i < 3; i++)
                CHECK_PATTERN(receive_buffer[i], int_count, 2, i), free(receive_buffer[i]), free(send_buffer[i]);
            MPI_Comm_free(&comm);
        }
    MPI_Type_free(&strided_type);
}

CASE(cancelled_receive_leaves_the_queue_and_can_start_again) {
    for (int wildcard_mask = 0; wildcard_mask < 4; wildcard_mask++) {
        int receive_buffer[3] = {-1, -1, -1};
        int source = wildcard_mask & 1 ? MPI_ANY_SOURCE : previous;
        int tag = wildcard_mask & 2 ? MPI_ANY_TAG : 6;
        MPI_Request receives[3];
        MPI_Irecv(&receive_buffer[0], 1, MPI_INT, source, tag, WORLD, &receives[0]);
        MPI_Recv_init(&receive_buffer[1], 1, MPI_INT, source, tag, WORLD, &receives[1]), MPI_Start(&receives[1]);
        MPI_Irecv(&receive_buffer[2], 1, MPI_INT, source, tag, WORLD, &receives[2]);
        for (int i = 1; i >= 0; i--) MPI_Cancel(&receives[i]), CHECK(wait_and_test_cancelled(&receives[i]));
        MPI_Start(&receives[1]);
        barrier();
        for (int i = 0; i < 2; i++) MPI_Send(&i, 1, MPI_INT, next, 6, WORLD);
        for (int i = 1; i < 3; i++) CHECK(!wait_and_test_cancelled(&receives[i]));
        CHECK(receive_buffer[0] == -1 && receive_buffer[1] == 1 && receive_buffer[2] == 0);
        MPI_Request_free(&receives[1]);
        barrier();
    }
}

CASE(cancel_that_races_a_message_neither_loses_nor_duplicates_it) {
    FOR_COUNTS(int_count)
        for (int poll_count = 0; poll_count < 40; poll_count += 1 + poll_count / 2) {
            int *send_buffer = allocate_pattern(int_count, 1, poll_count);
            int *receive_buffer = allocate_untouched(int_count);
            int flag;
            MPI_Request send, receive;
            MPI_Irecv(receive_buffer, int_count, MPI_INT, previous, 0, WORLD, &receive);
            MPI_Isend(send_buffer, int_count, MPI_INT, next, 0, WORLD, &send);
            for (int i = 0; i < poll_count; i++) MPI_Request_get_status(receive, &flag, MPI_STATUS_IGNORE);
            MPI_Cancel(&receive);
            if (wait_and_test_cancelled(&receive)) {
                CHECK_EQUAL(receive_buffer[0], UNTOUCHED);
                MPI_Recv(receive_buffer, int_count, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
            }
            wait_request(&send);
            CHECK_PATTERN(receive_buffer, int_count, 1, poll_count);
            free(send_buffer), free(receive_buffer);
        }
}

CASE(send_is_either_cancelled_or_delivered) {
    FOR_COUNTS(int_count) {
        int *send_buffer = allocate_pattern(int_count, 1, 8);
        int *receive_buffer = allocate_untouched(int_count);
        int local_cancelled;
        int peer_cancelled;
        MPI_Request send, receive;
        MPI_Isend(send_buffer, int_count, MPI_INT, next, 0, WORLD, &send);
        MPI_Cancel(&send);
        MPI_Irecv(receive_buffer, int_count, MPI_INT, previous, 0, WORLD, &receive);
        local_cancelled = wait_and_test_cancelled(&send);
        MPI_Sendrecv(&local_cancelled, 1, MPI_INT, next, 1, &peer_cancelled, 1, MPI_INT, previous, 1, WORLD,
                     MPI_STATUS_IGNORE);
        if (peer_cancelled) MPI_Cancel(&receive);
        CHECK_EQUAL(wait_and_test_cancelled(&receive), peer_cancelled);
        if (!peer_cancelled) CHECK_PATTERN(receive_buffer, int_count, 1, 8);
        free(send_buffer), free(receive_buffer), barrier();
    }
}

CASE(unmatched_send_is_cancelled_and_its_neighbors_are_not) {
    FOR_COUNTS(int_count)
        for (int to_self = 0; to_self < 2; to_self++) {
            int *send_buffer[3], *receive_buffer = allocate_untouched(int_count);
            int destination = to_self ? rank : next, source = to_self ? rank : previous;
            MPI_Request sends[3];
            for (int i = 0; i < 3; i++)
                MPI_Issend(send_buffer[i] = allocate_pattern(int_count, 1, i), int_count, MPI_INT, destination, 3,
                           WORLD, &sends[i]);
            MPI_Cancel(&sends[1]);
            CHECK(wait_and_test_cancelled(&sends[1]));
            barrier();
            for (int i = 0; i < 3; i += 2) {
                MPI_Recv(receive_buffer, int_count, MPI_INT, source, 3, WORLD, MPI_STATUS_IGNORE);
                CHECK_PATTERN(receive_buffer, int_count, 1, i);
            }
            CHECK(!probe_message(source, 3));
            MPI_Waitall(3, sends, MPI_STATUSES_IGNORE);
            free(send_buffer[0]), free(send_buffer[1]), free(send_buffer[2]), free(receive_buffer), barrier();
        }
}

CASE(wildcard_receive_matches_no_internal_message) {
    Group ring = create_cartesian_group(WORLD, 1, &size, (int[]){1});
    int value = -1;
    MPI_Request wildcard, request;
    MPI_Comm derived_comms[3];
    MPI_Irecv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, ring.comm, &wildcard);
    run_calls(&ring, BARRIER, 16, 1), run_calls(&ring, BARRIER, 40000, 1);
    MPI_Comm_dup(ring.comm, &derived_comms[0]);
    MPI_Comm_split(ring.comm, rank % 2, 0, &derived_comms[1]);
    MPI_Comm_idup(ring.comm, &derived_comms[2], &request), wait_request(&request);
    CHECK(!is_complete(&wildcard));
    barrier();
    MPI_Send(&rank, 1, MPI_INT, next, 0, ring.comm);
    wait_request(&wildcard);
    CHECK_EQUAL(value, previous);
    for (int i = 0; i < 3; i++) MPI_Comm_free(&derived_comms[i]);
    MPI_Comm_free(&ring.comm);
}

CASE(probe_matches_no_collective_message) {
    MPI_Comm sync_comm = duplicate_comm(WORLD);
    MPI_Request requests[2];
    int sum = 1, send_buffer[size], receive_buffer[size];
    memset(send_buffer, 0, sizeof send_buffer);
    if (rank == 0) MPI_Barrier(sync_comm);
    for (int i = 0; rank == 0 && i < 100; i++) CHECK(!probe_message(MPI_ANY_SOURCE, MPI_ANY_TAG));
    MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD, &requests[0]);
    MPI_Ialltoall(send_buffer, 1, MPI_INT, receive_buffer, 1, MPI_INT, WORLD, &requests[1]);
    if (rank != 0) MPI_Barrier(sync_comm);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    CHECK_EQUAL(sum, size);
    MPI_Comm_free(&sync_comm);
}

CASE(equal_envelopes_do_not_match_across_communicators) {
    enum { COMM_COUNT = 40 };
    MPI_Comm comms[COMM_COUNT];
    int values[COMM_COUNT];
    MPI_Request sends[COMM_COUNT];
    /* Each send starts immediately, possibly before the peer has finished creating the communicator. */
    for (int i = 0; i < COMM_COUNT; i++) {
        values[i] = i, comms[i] = duplicate_comm(i ? comms[i / 2] : WORLD);
        MPI_Isend(&values[i], 1, MPI_INT, next, 0, comms[i], &sends[i]);
    }
    for (int i = COMM_COUNT - 1; i >= 0; i--) CHECK_EQUAL(receive_int(MPI_ANY_SOURCE, MPI_ANY_TAG, comms[i]), i);
    MPI_Waitall(COMM_COUNT, sends, MPI_STATUSES_IGNORE);
    for (int i = 0; i < COMM_COUNT; i++) MPI_Comm_free(&comms[i]);
}

/* The unexpected queue grows far beyond the limit of a linear search, and changes between searches with each kind of
 * wildcard. */
CASE(wildcards_match_the_oldest_of_many_unexpected_messages) {
    enum { ROUND_COUNT = 3, MESSAGE_COUNT = 300, TAG_COUNT = 50 };
    MPI_Comm comms[] = {duplicate_comm(WORLD), duplicate_comm(WORLD)};
    bool received[ROUND_COUNT * MESSAGE_COUNT][size];
    memset(received, 0, sizeof received);
    for (int round = 0, attempt = 0; round < ROUND_COUNT; round++) {
        /* One rank sends at a time, so that the arrival order is known. */
        for (int sender = 1; sender < size; sender++, barrier()) {
            for (int i = round * MESSAGE_COUNT; rank == sender && i < (round + 1) * MESSAGE_COUNT; i++)
                MPI_Send(&i, 1, MPI_INT, 0, i / 2 % TAG_COUNT, comms[i % 2]);
            if (rank == sender) MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
            if (rank == 0) MPI_Recv(NULL, 0, MPI_INT, sender, 0, WORLD, MPI_STATUS_IGNORE);
        }
        for (int remaining = (size - 1) * (round < ROUND_COUNT - 1 ? 1 : ROUND_COUNT + 1) * MESSAGE_COUNT / 2;
             rank == 0 && remaining; attempt++) {
            int comm_index = attempt / 4 % 2;
            int source = attempt & 1 ? MPI_ANY_SOURCE : size - 1 - attempt / 8 % (size - 1);
            int tag = attempt & 2 ? MPI_ANY_TAG : TAG_COUNT - 1 - attempt / 8 % TAG_COUNT;
            int expected = -1;
            int expected_source = 0;
            int found;
            int actual;
            for (int arrival_index = 0; expected < 0 && arrival_index < (round + 1) * (size - 1) * MESSAGE_COUNT;
                 arrival_index++) {
                int i = arrival_index / ((size - 1) * MESSAGE_COUNT) * MESSAGE_COUNT + arrival_index % MESSAGE_COUNT;
                expected_source = 1 + arrival_index / MESSAGE_COUNT % (size - 1);
                bool matches = i % 2 == comm_index && (source < 0 || source == expected_source) &&
                               (tag < 0 || tag == i / 2 % TAG_COUNT);
                if (matches && !received[i][expected_source]) expected = i;
            }
            MPI_Status status;
            MPI_Iprobe(source, tag, comms[comm_index], &found, MPI_STATUS_IGNORE);
            CHECK_EQUAL(found, expected >= 0);
            if (!found) continue;
            MPI_Recv(&actual, 1, MPI_INT, source, tag, comms[comm_index], &status);
            CHECK_EQUAL(actual, expected);
            CHECK_EQUAL(status.MPI_SOURCE, expected_source);
            received[expected][expected_source] = true, remaining--;
        }
        barrier();
    }
    MPI_Comm_free(&comms[0]), MPI_Comm_free(&comms[1]);
}

/* Matches in reverse order, which costs a linear search 5 * 10^9 steps. Also wraps any 16-bit sequence number. */
NAMED_CASE(hundred_thousand_posted_and_unexpected) {
    enum { MESSAGE_COUNT = 100000 };
    static int send_buffer[MESSAGE_COUNT], receive_buffer[MESSAGE_COUNT];
    static MPI_Request requests[2 * MESSAGE_COUNT];
    for (int variant = 0; variant < 4; variant++) {
        int unexpected = variant & 1, source = variant & 2 ? MPI_ANY_SOURCE : previous;
        for (int phase = 0; phase < 2; phase++, barrier())
            for (int i = 0; i < MESSAGE_COUNT; i++) {
                int tag = MESSAGE_COUNT - 1 - i;
                if (phase == unexpected) MPI_Irecv(&receive_buffer[tag], 1, MPI_INT, source, tag, WORLD, &requests[i]);
                else {
                    send_buffer[i] = i + variant;
                    MPI_Isend(&send_buffer[i], 1, MPI_INT, next, i, WORLD, &requests[MESSAGE_COUNT + i]);
                }
            }
        MPI_Waitall(2 * MESSAGE_COUNT, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < MESSAGE_COUNT; i++) CHECK_EQUAL(receive_buffer[i], i + variant);
    }
}

MAIN(MPI_THREAD_SINGLE)
