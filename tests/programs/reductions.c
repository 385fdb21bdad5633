/* Every predefined operation on every type that MPI allows for it, and the reproducibility and operand order of
 * reductions. */
#include "layout.h"
#include <complex.h>
#include <math.h>

static void reduce_locally(const void *send_buffer, void *receive_buffer, int element_count, MPI_Datatype type,
                           MPI_Op op) {
    MPI_Aint lower_bound, extent;
    MPI_Type_get_extent(type, &lower_bound, &extent);
    char *gathered = allocate_zeroed(size * element_count * extent);
    MPI_Allgather(send_buffer, element_count, type, gathered, element_count, type, WORLD);
    memcpy(receive_buffer, gathered + (size - 1) * element_count * extent, element_count * extent);
    for (int r = size - 2; r >= 0; r--)
        MPI_Reduce_local(gathered + r * element_count * extent, receive_buffer, element_count, type, op);
    free(gathered);
}

enum { METHOD_COUNT = 6 };

/* Reduces `element_count` elements with the MPI call that `method` selects. Returns the number of results on this rank.
 * Sets `first_index` to the index of the first result, and `operand_count` to the number of contributing ranks. */
static int run_reduction(int method, const void *send_buffer, void *receive_buffer, int element_count,
                         MPI_Datatype type, MPI_Op op, int *first_index, int *operand_count) {
    MPI_Request request;
    *first_index = method == 2 ? element_count / size * rank : 0, *operand_count = method == 3 ? rank + 1 : size;
    if (method == 0) MPI_Allreduce(send_buffer, receive_buffer, element_count, type, op, WORLD);
    if (method == 1) MPI_Reduce(send_buffer, receive_buffer, element_count, type, op, size - 1, WORLD);
    if (method == 2) MPI_Reduce_scatter_block(send_buffer, receive_buffer, element_count / size, type, op, WORLD);
    if (method == 3) MPI_Scan(send_buffer, receive_buffer, element_count, type, op, WORLD);
    if (method == 4)
        MPI_Iallreduce(send_buffer, receive_buffer, element_count, type, op, WORLD, &request), wait_request(&request);
    if (method == 5) reduce_locally(send_buffer, receive_buffer, element_count, type, op);
    return method == 1 && rank != size - 1 ? 0 : method == 2 ? element_count / size : element_count;
}

/* Small values of both signs, whose sums and products are exact in floating point and wrap in narrow integers. */
static int get_operand(int source_rank, int i) {
    return (int)(hash_pair(source_rank, i) % 4 ? hash_pair(i, source_rank) % 201 - 100 : 0) /
           (source_rank < 3 ? 1 : 50);
}

static int next_large_method;

/* Checks `op` on `type`: a small vector with every method, and a large vector with one. `value` is element `i` of rank
 * `r`. `combine` reduces the operands `a` and `b`, and `is_equal` compares the expected `a` with the actual `b`. */
#define CHECK_REDUCTION(T, type, op, value, combine, is_equal)                                                   \
    for (int method = 0; method <= METHOD_COUNT; method++) {                                                     \
        int element_count = method < METHOD_COUNT ? 67 : 20011, first_index, operand_count;                      \
        T *send_buffer = allocate_zeroed(element_count * sizeof(T)),                                             \
          *receive_buffer = allocate_zeroed((element_count + 1) * sizeof(T));                                    \
        SET_STEP("%s on %s, method %d", #combine, get_type_name(type), method);                                  \
        for (int i = 0, r = rank; i < element_count; i++) send_buffer[i] = value;                                \
        int result_count = run_reduction(method < METHOD_COUNT ? method : next_large_method++ % 3, send_buffer,  \
                                         receive_buffer, element_count, type, op, &first_index, &operand_count); \
        for (int i = first_index; i < first_index + result_count; i++) {                                         \
            int r = 0;                                                                                           \
            T a = value, b;                                                                                      \
            for (r = 1; r < operand_count; r++) b = value, a = combine;                                          \
            b = receive_buffer[i - first_index];                                                                 \
            if (!(is_equal)) FAIL("element %d differs from the locally computed result", i);                     \
        }                                                                                                        \
        free(send_buffer), free(receive_buffer);                                                                 \
    }

static const char *get_type_name(MPI_Datatype type) {
    static char name[MPI_MAX_OBJECT_NAME];
    int length;
    MPI_Type_get_name(type, name, &length);
    return name;
}

#define CHECK_SCALAR(T, type, op, combine) CHECK_REDUCTION(T, type, op, (T)get_operand(r, i), combine, a == b)
#define CHECK_ARITHMETIC(T, type)             \
    CHECK_SCALAR(T, type, MPI_SUM, a + b)     \
    CHECK_SCALAR(T, type, MPI_PROD, (a * b))  \
    CHECK_SCALAR(T, type, MPI_MIN, MIN(a, b)) \
    CHECK_SCALAR(T, type, MPI_MAX, MAX(a, b))
#define CHECK_BITWISE(T, type)               \
    CHECK_SCALAR(T, type, MPI_BAND, (a & b)) \
    CHECK_SCALAR(T, type, MPI_BOR, a | b)    \
    CHECK_SCALAR(T, type, MPI_BXOR, a ^ b)
#define CHECK_TRUTH_VALUE(T, type, op, value, combine) CHECK_REDUCTION(T, type, op, value, combine, !a == !b)
#define CHECK_LOGICAL(T, type, value)                     \
    CHECK_TRUTH_VALUE(T, type, MPI_LAND, value, (a && b)) \
    CHECK_TRUTH_VALUE(T, type, MPI_LOR, value, a || b)    \
    CHECK_TRUTH_VALUE(T, type, MPI_LXOR, value, !a != !b)

/* One function per C type, to keep the program small. */
#define DEFINE_INTEGER_CHECK(T)                                   \
    static void check_##T(MPI_Datatype type, bool is_c_integer) { \
        CHECK_ARITHMETIC(T, type)                                 \
        CHECK_BITWISE(T, type)                                    \
        if (is_c_integer) {                                       \
            CHECK_LOGICAL(T, type, (T)get_operand(r, i))          \
        }                                                         \
    }
DEFINE_INTEGER_CHECK(int8_t)
DEFINE_INTEGER_CHECK(uint8_t)
DEFINE_INTEGER_CHECK(int16_t)
DEFINE_INTEGER_CHECK(uint16_t)
DEFINE_INTEGER_CHECK(int32_t)
DEFINE_INTEGER_CHECK(uint32_t)
DEFINE_INTEGER_CHECK(int64_t)
DEFINE_INTEGER_CHECK(uint64_t)

static void check_integers(const MPI_Datatype *types, int count, bool is_signed, bool is_c_integer) {
    for (int i = 0, bytes; i < count; i++) {
        MPI_Type_size(types[i], &bytes);
        typeof(check_int8_t) *const checks[][9] = {
            {[1] = check_uint8_t, check_uint16_t, [4] = check_uint32_t, [8] = check_uint64_t},
            {[1] = check_int8_t, check_int16_t, [4] = check_int32_t, [8] = check_int64_t}};
        checks[is_signed][bytes](types[i], is_c_integer);
    }
}

CASE(integers) {
    MPI_Datatype signed_types[] = {MPI_SIGNED_CHAR, MPI_SHORT,   MPI_INT,     MPI_LONG,   MPI_LONG_LONG,
                                   MPI_INT8_T,      MPI_INT16_T, MPI_INT32_T, MPI_INT64_T};
    MPI_Datatype unsigned_types[] = {MPI_UNSIGNED_CHAR, MPI_UNSIGNED_SHORT,     MPI_UNSIGNED,
                                     MPI_UNSIGNED_LONG, MPI_UNSIGNED_LONG_LONG, MPI_UINT8_T,
                                     MPI_UINT16_T,      MPI_UINT32_T,           MPI_UINT64_T};
    MPI_Datatype non_c_types[] = {MPI_INTEGER,  MPI_INTEGER1, MPI_INTEGER2, MPI_INTEGER4,
                                  MPI_INTEGER8, MPI_AINT,     MPI_OFFSET,   MPI_COUNT};
    check_integers(signed_types, LENGTH(signed_types), true, true);
    check_integers(unsigned_types, LENGTH(unsigned_types), false, true);
    check_integers(non_c_types, LENGTH(non_c_types), true, false);
    CHECK_BITWISE(uint8_t, MPI_BYTE)
}

#define FOR_TYPES(type, ...)                                                              \
    for (MPI_Datatype list_[] = {__VA_ARGS__, MPI_DATATYPE_NULL}, *cursor_ = list_, type; \
         (type = *cursor_) != MPI_DATATYPE_NULL; cursor_++)

CASE(logicals) {
    FOR_TYPES(type, MPI_C_BOOL, MPI_CXX_BOOL) {
        CHECK_LOGICAL(bool, type, get_operand(r, i) > 0)
    }
    CHECK_LOGICAL(int, MPI_LOGICAL, get_operand(r, i) > 0)
}

#define COMPLEX_OPERAND (get_operand(r, i) / 8 + get_operand(r, i + 1) / 8 * I)
#define CHECK_COMPLEX(T, type)                                        \
    CHECK_REDUCTION(T, type, MPI_SUM, COMPLEX_OPERAND, a + b, a == b) \
    CHECK_REDUCTION(T, type, MPI_PROD, COMPLEX_OPERAND, a *b, a == b)

CASE(floating_point) {
    MPI_Datatype f90_real_type;
    MPI_Type_create_f90_real(15, MPI_UNDEFINED, &f90_real_type);
    FOR_TYPES(type, MPI_FLOAT, MPI_REAL, MPI_REAL4) {
        CHECK_ARITHMETIC(float, type)
    }
    FOR_TYPES(type, MPI_DOUBLE, MPI_DOUBLE_PRECISION, MPI_REAL8, f90_real_type) {
        CHECK_ARITHMETIC(double, type)
    }
    CHECK_ARITHMETIC(long double, MPI_LONG_DOUBLE)
    FOR_TYPES(type, MPI_C_FLOAT_COMPLEX, MPI_CXX_FLOAT_COMPLEX, MPI_COMPLEX, MPI_COMPLEX8) {
        CHECK_COMPLEX(float complex, type)
    }
    FOR_TYPES(type, MPI_C_DOUBLE_COMPLEX, MPI_CXX_DOUBLE_COMPLEX, MPI_DOUBLE_COMPLEX, MPI_COMPLEX16) {
        CHECK_COMPLEX(double complex, type)
    }
    FOR_TYPES(type, MPI_C_LONG_DOUBLE_COMPLEX, MPI_CXX_LONG_DOUBLE_COMPLEX) {
        CHECK_COMPLEX(long double complex, type)
    }
}

/* Values tie often, and the lowest index is not on the lowest rank. */
#define CHECK_LOCATION(type, op, relation)                                                         \
    CHECK_REDUCTION(Pair, type, op, ((Pair){get_operand(r, i) / 40, (r * 5 + i) % 7}),             \
                    a.value relation b.value || (a.value == b.value && a.index < b.index) ? a : b, \
                    a.value == b.value && a.index == b.index)
#define CHECK_PAIRS(Value, Index, type)     \
    {                                       \
        typedef struct {                    \
            Value value;                    \
            Index index;                    \
        } Pair;                             \
        CHECK_LOCATION(type, MPI_MINLOC, <) \
        CHECK_LOCATION(type, MPI_MAXLOC, >) \
    }

CASE(minloc_and_maxloc) {
    CHECK_PAIRS(short, int, MPI_SHORT_INT)
    CHECK_PAIRS(int, int, MPI_2INT)
    CHECK_PAIRS(long, int, MPI_LONG_INT)
    CHECK_PAIRS(float, int, MPI_FLOAT_INT)
    CHECK_PAIRS(double, int, MPI_DOUBLE_INT)
    CHECK_PAIRS(long double, int, MPI_LONG_DOUBLE_INT)
    CHECK_PAIRS(int, int, MPI_2INTEGER)
    CHECK_PAIRS(float, float, MPI_2REAL)
    CHECK_PAIRS(double, double, MPI_2DOUBLE_PRECISION)
}

static uint64_t hash_bytes(const void *data, long bytes) {
    uint64_t hash = 0;
    for (long i = 0; i < bytes; i++) hash = hash * 0x100000001b3 + ((const unsigned char *)data)[i];
    return hash;
}

/* Checks that repeated calls give bitwise identical results, and returns their hash. The arrival order of the ranks
 * varies, and the calls span the lazy set-up of a new communicator. */
static uint64_t check_repeatable(int element_count, MPI_Op op, bool use_new_comm) {
    MPI_Comm comm = use_new_comm ? duplicate_comm(WORLD) : WORLD;
    double *send_buffer = allocate_zeroed((element_count + 8) * sizeof(double)),
           *receive_buffer = allocate_zeroed((element_count + 8) * sizeof(double));
    uint64_t first_hashes[4], rank_hashes[size];
    for (int call = 0; call < (use_new_comm && element_count < 1000 ? 400 : 48); call++) {
        int method = call % 4, offset = (call / 4 + rank) % 8, result_count = element_count;
        MPI_Request request;
        SET_STEP("%d doubles, call %d", element_count, call);
        for (int i = 0; i < element_count; i++) {
            double nan_or_zero = (rank + i) % 5 == 0 ? NAN : (rank + i) % 2 ? 0.0 : -0.0;
            send_buffer[offset + i] =
                op == MPI_SUM ? ldexp(hash_pair(rank, i) / 0x1p63 - 1, hash_pair(i, rank) % 9) : nan_or_zero;
        }
        if (call / 4 % size == rank && call < 48) usleep(200);
        if (method == 0)
            MPI_Allreduce(send_buffer + offset, receive_buffer + offset, element_count, MPI_DOUBLE, op, comm);
        if (method == 1) {
            MPI_Iallreduce(send_buffer + offset, receive_buffer + offset, element_count, MPI_DOUBLE, op, comm,
                           &request);
            wait_request(&request);
        }
        if (method == 2) {
            MPI_Reduce(send_buffer + offset, receive_buffer + offset, element_count, MPI_DOUBLE, op, 1, comm);
            result_count = rank == 1 ? element_count : 0;
        }
        if (method == 3)
            MPI_Reduce_scatter_block(send_buffer + offset, receive_buffer + offset, result_count = element_count / size,
                                     MPI_DOUBLE, op, comm);
        uint64_t hash = hash_bytes(receive_buffer + offset, result_count * sizeof(double));
        if (call < 4) first_hashes[method] = hash;
        CHECK(hash == first_hashes[method]);
    }
    for (int method = 0; method < 2; method++) {
        MPI_Allgather(&first_hashes[method], 1, MPI_UINT64_T, rank_hashes, 1, MPI_UINT64_T, comm);
        for (int r = 0; r < size; r++) CHECK(rank_hashes[r] == rank_hashes[0]);
    }
    if (use_new_comm) MPI_Comm_free(&comm);
    free(send_buffer), free(receive_buffer);
    return first_hashes[0];
}

/* The test compares the printed hash between two runs. */
CASE(bitwise_identical_on_every_rank_and_call) {
    uint64_t hash = 0;
    for (int use_new_comm = 0; use_new_comm < 2; use_new_comm++) {
        for (int element_count = 3; element_count < 100000; element_count *= 12)
            hash = hash_pair(hash, check_repeatable(element_count, MPI_SUM, use_new_comm));
        check_repeatable(37, MPI_MAX, use_new_comm), check_repeatable(9000, MPI_MIN, use_new_comm);
    }
    if (rank == 0) printf("result_hash %u\n", (unsigned)hash);
}

/* 2 x 2 matrices, with a gap after each entry and a lower bound before the first. */
typedef struct {
    unsigned padding[3], entries[4][2];
} Matrix;
static MPI_Datatype matrix_type;

static void multiply_matrices(void *left, void *right, int *count, MPI_Datatype *type) {
    CHECK(*type == matrix_type);
    check_communicator(MPI_COMM_SELF, 1);
    for (int i = 0; i < *count; i++) {
        unsigned (*a)[2] = ((Matrix *)left)[i].entries, (*b)[2] = ((Matrix *)right)[i].entries, product[4];
        for (int k = 0; k < 4; k++) product[k] = a[k & 2][0] * b[k & 1][0] + a[k | 1][0] * b[k | 2][0];
        for (int k = 0; k < 4; k++) b[k][0] = product[k];
    }
}

static Matrix create_matrix(int source_rank, int i) {
    Matrix matrix = {0};
    for (int k = 0; k < 4; k++) matrix.entries[k][0] = hash_pair(source_rank, 4 * i + k);
    return matrix;
}

CASE(user_operation_receives_its_layout_in_rank_order_and_may_call_mpi) {
    MPI_Op op;
    MPI_Type_create_indexed_block(4, 1, (int[]){3, 5, 7, 9}, MPI_UNSIGNED, &matrix_type);
    matrix_type = resize_type(matrix_type, 8, sizeof(Matrix));
    MPI_Op_create(multiply_matrices, false, &op);
    CHECK_REDUCTION(Matrix, matrix_type, op, create_matrix(r, i),
                    (multiply_matrices(&a, &b, &(int){1}, &matrix_type), b), !memcmp(&a, &b, sizeof a))
    MPI_Op_free(&op), MPI_Type_free(&matrix_type);
}

/* Open MPI may reject this call or compute it, but UCC would return success without writing a result. */
CASE(bitwise_operation_on_floats_is_rejected_or_correct) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    uint32_t send_buffer = 1u << rank, receive_buffer = 0;
    CHECK(MPI_Allreduce(&send_buffer, &receive_buffer, 1, MPI_FLOAT, MPI_BOR, WORLD) != MPI_SUCCESS ||
          receive_buffer == (1u << size) - 1);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void *recorded_operands[2];
static void record_operands(void *input, void *output, int *count, MPI_Datatype *type) {
    recorded_operands[0] = input, recorded_operands[1] = output;
}

CASE(user_operation_runs_on_the_buffers_of_the_program) {
    enum { COUNT = 100000 };
    int *input = allocate_untouched(2 * COUNT), *output = allocate_untouched(2 * COUNT);
    MPI_Op op;
    MPI_Op_create(record_operands, true, &op);
    MPI_Reduce_local(input, output, COUNT, MPI_INT, op);
    CHECK(recorded_operands[0] == input && recorded_operands[1] == output);
    /* The operation might write the gaps of its output. */
    MPI_Reduce_local(input, output, 100, create_strided_type(2), op);
    CHECK(recorded_operands[0] == input && recorded_operands[1] != output);
    MPI_Op_free(&op), free(input), free(output);
}

MAIN(MPI_THREAD_SINGLE)
