/* Tests every callback in the table of an MPI_Comm. Any argument selects MPI_THREAD_MULTIPLE. */
#include <malloc.h>
#include <mpi.h>
#include <pthread.h>
#include <ucp/api/ucp.h>

#include "api.h"

static tandem_table table = {.struct_size = sizeof table};

static tandem_conversion commit_and_convert(MPI_Datatype *type) {
    tandem_conversion conversion = {.struct_size = sizeof conversion};
    MPI_Type_commit(type);
    CHECK_OK(table.convert(table.group, *type, &conversion));
    return conversion;
}

static void test_layouts(void) {
    MPI_Datatype strided, shifted;
    MPI_Type_vector(3, 1, 2, MPI_CHAR, &strided);
    tandem_conversion uncommitted = {.struct_size = sizeof uncommitted};
    CHECK_OK(table.convert(table.group, strided, &uncommitted));
    MPI_Type_create_hindexed_block(1, 6, (MPI_Aint[]){2}, MPI_CHAR, &shifted);
    tandem_conversion with_gaps = commit_and_convert(&strided), contiguous = commit_and_convert(&shifted);
    CHECK(with_gaps.size == 3 && with_gaps.extent == 5 && !with_gaps.contiguous &&
          with_gaps.layout == uncommitted.layout);
    CHECK(contiguous.contiguous && contiguous.ucp_offset == 2 && contiguous.true_upper_bound == 8);
    CHECK(contiguous.ucp_datatype == ucp_dt_make_contig(6));

    void *persistent;
    CHECK_OK(table.retain(contiguous.layout));
    CHECK_OK(table.take_persistent_request(table.group, 8, with_gaps.layout, &persistent));
    MPI_Type_free(&strided);
    MPI_Type_free(&shifted);

    char source[] = "a-b-cd-e-f", packed[] = "....", target[] = "........";
    tandem_range source_range = {sizeof source_range, with_gaps.layout, source, 2, 1},
                 destination_range = {sizeof destination_range, contiguous.layout, target, 1, 1};
    CHECK_OK(table.pack(&source_range, packed, 4));
    CHECK(!strcmp(packed, "bcde"));
    CHECK_OK(table.copy(&source_range, &destination_range, 5));
    CHECK(!strcmp(target, "...bcdef"));
    CHECK_OK(table.unpack(&source_range, "XYZ", 3));
    CHECK(!strcmp(source, "a-X-YZ-e-f"));
    CHECK_ERROR(table.pack(&source_range, packed, 6), ARGUMENT,
                "tandem_table.pack: `bytes` is 6 and `source->offset` is 1");
    CHECK_ERROR(table.unpack(&source_range, NULL, 1), ARGUMENT, "`packed` is a null");
    source_range.base = NULL;
    CHECK_ERROR(table.copy(&source_range, &destination_range, 1), ARGUMENT, "`base` is a null");
    CHECK_OK(table.release(contiguous.layout));
    CHECK_OK(table.return_request(table.group, persistent));
}

static void subtract(void *left, void *right, int *count, MPI_Datatype *type) {
    CHECK(*type == MPI_INT);
    for (int i = 0; i < *count; i++) ((int *)right)[i] = ((int *)left)[i] - ((int *)right)[i];
}

static void test_reductions(void) {
    int left[] = {10, 20}, right[] = {1, 2};
    MPI_Op op;
    MPI_Op_create(subtract, 0, &op);
    CHECK_OK(table.reduce(table.group, op, MPI_INT, left, right, 2));
    CHECK_OK(table.reduce(table.group, MPI_SUM, MPI_INT, left, right, 2));
    CHECK(right[0] == 19 && right[1] == 38);
    MPI_Op_free(&op);
}

/* Each rank gets `previous - own` or the sum at every `stride`th int, on each path of a reducing receive. */
static void test_reducing_receive(uint64_t tag, MPI_Op op, int stride, int count, bool is_in_place) {
    uint32_t next = (table.rank + 1) % table.ranks, previous = (table.rank + table.ranks - 1) % table.ranks;
    int *sent = calloc(3 * count * stride, sizeof(int)), *operand = sent + count * stride;
    int *result = is_in_place ? operand : operand + count * stride;
    MPI_Datatype type = MPI_INT;
    if (stride > 1) MPI_Type_create_resized(MPI_INT, 0, stride * sizeof(int), &type), MPI_Type_commit(&type);
    for (int i = 0; i < count * stride; i++) result[i] = -1, sent[i] = operand[i] = i * (table.rank + 1);
    tandem_transfer *send, *receive;
    CHECK_OK(table.start_send(table.group, sent, count, type, next, tag, &send));
    CHECK_OK(table.start_reducing_receive(table.group, op, operand, result, count, type, previous, tag, &receive));
    while (!table.test_transfer(receive)) continue;
    CHECK_OK(table.finish_transfer(receive));
    CHECK_OK(table.finish_transfer(send));
    for (int i = 0; i < count * stride; i++) {
        int own = i * (table.rank + 1), incoming = i * (previous + 1);
        CHECK(result[i] == (i % stride ? (is_in_place ? own : -1) : op == MPI_SUM ? incoming + own : incoming - own));
    }
    if (stride > 1) MPI_Type_free(&type);
    free(sent);
}

static void subtract_strided(void *left, void *right, int *count, MPI_Datatype *type) {
    MPI_Aint lower_bound, extent;
    MPI_Type_get_extent(*type, &lower_bound, &extent);
    for (long i = 0; i < *count * extent / 4; i += extent / 4) ((int *)right)[i] = ((int *)left)[i] - ((int *)right)[i];
}

static void test_transfers(void) {
    uint32_t next = (table.rank + 1) % table.ranks, previous = (table.rank + table.ranks - 1) % table.ranks;
    tandem_tags tags = {.struct_size = sizeof tags};
    tandem_transfer *sends[3], *receive;
    MPI_Op op;
    CHECK_OK(table.reserve_tags(table.group, &tags));
    MPI_Op_create(subtract_strided, 0, &op);
    for (int count = 1; count < 400000; count *= 70)
        for (int is_in_place = 0; is_in_place < 2; is_in_place++) {
            test_reducing_receive(tags.base, MPI_SUM, 1, count, is_in_place);
            test_reducing_receive(tags.base, op, 1, count, is_in_place);
            test_reducing_receive(tags.base, op, 2, count, is_in_place);
        }
    MPI_Op_free(&op);

    /* The tags differ in their lowest and in their highest free bit, and MPI's wildcards see none of them. */
    uint64_t offsets[] = {0, 1, ~tags.mask / 2 + 1};
    int values[] = {10, 11, 12}, value = -1, is_found;
    for (int i = 0; i < 3; i++)
        CHECK_OK(
            table.start_send(table.group, values + i, i ? 1 : 2, MPI_INT, next, tags.base | offsets[i], sends + i));
    for (int i = 2; i >= 0; i--) {
        CHECK_OK(table.start_receive(table.group, &value, 1, MPI_INT, previous, tags.base | offsets[i], &receive));
        if (i) CHECK_OK(table.finish_transfer(receive));
        else CHECK_ERROR(table.finish_transfer(receive), TRUNCATED, "does not fit");
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &is_found, MPI_STATUS_IGNORE);
        CHECK(value == values[i] && !is_found);
    }
    for (int i = 0; i < 3; i++) CHECK_OK(table.finish_transfer(sends[i]));
    CHECK_OK(table.start_receive(table.group, &value, 1, MPI_INT, previous, tags.base | 2, &receive));
    CHECK(!table.test_transfer(receive));
    table.cancel_transfer(receive);
    CHECK_OK(table.finish_transfer(receive));
    CHECK_ERROR(table.start_send(table.group, values, 1, MPI_INT, table.ranks, tags.base, sends), ARGUMENT,
                "`destination`");
    CHECK_ERROR(table.start_receive(table.group, NULL, 1, MPI_INT, 0, tags.base, sends), ARGUMENT,
                "`buffer` is a null");
    MPI_Barrier(MPI_COMM_WORLD);

    ucp_context_h context;
    ucp_context_attr_t attributes = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    CHECK_OK(table.context(table.group, &context));
    CHECK(ucp_context_query(context, &attributes) == UCS_OK && attributes.memory_types & 1);
}

/* Each message is unexpected, and its tag differs from all earlier ones in the high bits. */
static void test_tags_do_not_leak(void) {
    tandem_tags tags = {.struct_size = sizeof tags};
    tandem_transfer *transfers[2];
    size_t initial_bytes = 0;
    for (uint64_t i = 0; i < 10000; i++) {
        if (i % 512 == 0) CHECK_OK(table.reserve_tags(table.group, &tags));
        uint64_t tag = tags.base | (i << 31 & ~tags.mask);
        struct mallinfo2 heap = mallinfo2();
        if (i == 1000) initial_bytes = heap.uordblks + heap.hblkhd;
        CHECK(i <= 1000 || heap.uordblks + heap.hblkhd < initial_bytes + 100000);
        CHECK_OK(table.start_send(table.group, NULL, 0, MPI_INT, table.rank, tag, transfers));
        CHECK_OK(table.start_receive(table.group, NULL, 0, MPI_INT, table.rank, tag, transfers + 1));
        for (int k = 0; k < 2; k++) CHECK_OK(table.finish_transfer(transfers[k]));
    }
}

static void test_requests(void) {
    void *first, *second;
    CHECK_OK(table.take_request(table.group, TANDEM_REQUEST_BYTES, &first));
    CHECK_OK(table.take_request(table.group, 1, &second));
    CHECK(first != second && (uintptr_t)first % 64 == 0);
    memset(first, 0xff, TANDEM_REQUEST_BYTES);
    CHECK_OK(table.return_request(table.group, second));
    CHECK_OK(table.return_request(table.group, first));
    CHECK_ERROR(table.return_request(table.group, first), ARGUMENT, "already returned");
    CHECK_ERROR(table.take_request(table.group, TANDEM_REQUEST_BYTES + 1, &second), ARGUMENT,
                "`bytes` is 385; expected at most 384");

    /* Without threads the free list is a stack, so MPI's next request is the one just returned. */
    MPI_Request request;
    MPI_Irecv(NULL, 0, MPI_INT, 0, 0, MPI_COMM_SELF, &request);
    CHECK(table.threads || (void *)request == first);
    MPI_Send(NULL, 0, MPI_INT, 0, 0, MPI_COMM_SELF);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static unsigned complete_on_third_call(void *request) {
    static int call_count;
    CHECK_OK(table.progress(table.group));
    if (++call_count < 3) return 0;
    CHECK(call_count == 3);
    CHECK_OK(table.remove_progress(table.group, complete_on_third_call, request));
    MPI_Send(NULL, 0, MPI_INT, 0, 0, MPI_COMM_SELF);
    return 1;
}

static void test_progress_inside_mpi(void) {
    MPI_Request request;
    MPI_Irecv(NULL, 0, MPI_INT, 0, 0, MPI_COMM_SELF, &request);
    CHECK_OK(table.add_progress(table.group, complete_on_third_call, &request));
    CHECK_ERROR(table.add_progress(table.group, complete_on_third_call, &request), ARGUMENT, "already");
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK_OK(table.progress(table.group));
    CHECK_ERROR(table.remove_progress(table.group, complete_on_third_call, &request), ARGUMENT, "is not registered");
}

enum { RANGE_COUNT = 20 };

struct reservations {
    MPI_Comm comm;
    uint64_t bases[RANGE_COUNT];
};

static void *reserve_ranges(void *argument) {
    struct reservations *local = argument;
    tandem_table comm_table = {.struct_size = sizeof comm_table};
    tandem_tags tags = {.struct_size = sizeof tags};
    CHECK_OK(tandem_mpi_table(local->comm, &comm_table));
    for (int i = 0; i < RANGE_COUNT; i++) {
        CHECK_OK(comm_table.reserve_tags(comm_table.group, &tags));
        CHECK(tags.base >> 63 && tags.mask == UINT64_MAX << 40 && !(tags.base & ~tags.mask));
        local->bases[i] = tags.base;
        MPI_Bcast(&tags.base, 1, MPI_UINT64_T, 0, local->comm);
        CHECK(local->bases[i] == tags.base);
    }
    return NULL;
}

static void test_tags(void) {
    /* Rank 1 first reserves ranges alone, so that its next free range differs from the other ranks'. */
    struct reservations by_comm[3] = {{.comm = MPI_COMM_SELF}, {.comm = MPI_COMM_WORLD}};
    if (table.rank == 1) reserve_ranges(&by_comm[0]);
    MPI_Comm_dup(MPI_COMM_WORLD, &by_comm[2].comm);
    pthread_t thread;
    if (table.threads) CHECK(!pthread_create(&thread, NULL, reserve_ranges, &by_comm[1]));
    reserve_ranges(&by_comm[2]);
    if (table.threads) pthread_join(thread, NULL);
    else reserve_ranges(&by_comm[1]);
    for (int i = RANGE_COUNT; i < 3 * RANGE_COUNT; i++)
        for (int j = 0; j < i; j++)
            CHECK(by_comm[i / RANGE_COUNT].bases[i % RANGE_COUNT] != by_comm[j / RANGE_COUNT].bases[j % RANGE_COUNT]);
    MPI_Comm_free(&by_comm[2].comm);
}

static void test_invalid_arguments(void) {
    tandem_conversion conversion = {.struct_size = 8};
    ucp_ep_h endpoint;
    CHECK_ERROR(table.convert(table.group, MPI_INT, &conversion), ARGUMENT, "`conversion->struct_size` is 8");
    conversion.struct_size = sizeof conversion;
    CHECK_ERROR(table.convert(table.group, NULL, &conversion), ARGUMENT, "`datatype` is a null");
    CHECK_ERROR(table.convert(table.group, MPI_DATATYPE_NULL, &conversion), ARGUMENT, "MPI_DATATYPE_NULL");
    double left = 1, right = 2;
    CHECK_ERROR(table.reduce(table.group, MPI_SUM, MPI_DATATYPE_NULL, &left, &right, 1), ARGUMENT, "MPI_DATATYPE_NULL");
    const MPI_Op undefined[] = {MPI_OP_NULL, MPI_BAND, MPI_MAXLOC, MPI_NO_OP};
    for (int i = 0; i < 4; i++)
        CHECK_ERROR(table.reduce(table.group, undefined[i], MPI_DOUBLE, &left, &right, 1), UNAVAILABLE, "not defined");
    CHECK_ERROR(table.endpoint(table.group, table.ranks, &endpoint), ARGUMENT, "expected a rank below");
    CHECK_ERROR(table.worker(NULL, NULL), ARGUMENT, "`group` is a null");
    CHECK_ERROR(table.retain(NULL), ARGUMENT, "`layout` is a null");
    CHECK_ERROR(table.wait(table.group, NULL, NULL), ARGUMENT, "`done` is a null");
}

static void test_intercommunicator_is_rejected(void) {
    MPI_Comm half, intercomm;
    MPI_Comm_split(MPI_COMM_WORLD, table.rank == 0, 0, &half);
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, table.rank == 0, 0, &intercomm);
    CHECK_ERROR(tandem_mpi_table(intercomm, &table), ARGUMENT, "intercommunicator");
    MPI_Comm_free(&intercomm);
    MPI_Comm_free(&half);
}

int main(int argc, char **argv) {
    int level;
    CHECK_ERROR(tandem_mpi_table(MPI_COMM_WORLD, &table), UNAVAILABLE, "not been initialized");
    MPI_Init_thread(&argc, &argv, argc > 1 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
    CHECK_ERROR(tandem_mpi_table(MPI_COMM_NULL, &table), ARGUMENT, "MPI_COMM_NULL");
    CHECK_ERROR(tandem_mpi_table(MPI_COMM_WORLD, NULL), ARGUMENT, "`table` is a null");
    CHECK_OK(tandem_mpi_table(MPI_COMM_WORLD, &table));
    test_intercommunicator_is_rejected();
    CHECK(table.threads == (argc > 1));
    last_error = table.last_error;
    test_layouts();
    test_reductions();
    test_transfers();
    test_tags_do_not_leak();
    test_requests();
    test_progress_inside_mpi();
    test_tags();
    test_invalid_arguments();
    MPI_Finalize();
    last_error = tandem_last_error;
    CHECK_ERROR(tandem_mpi_table(MPI_COMM_WORLD, &table), UNAVAILABLE, "finalized");
    return 0;
}
