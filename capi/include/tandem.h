/* The C API of tandem, generated from capi/src by cbindgen.
 *
 * A call returns TANDEM_OK or an error code. After an error, tandem_last_error() returns the message, and output
 * parameters are unchanged unless documented otherwise. Pointers must not be null unless documented otherwise.
 *
 * Set a struct's `struct_size` to its sizeof before you pass it. Later versions may append fields. The library accepts
 * the size from its own header and from every earlier release, and accesses only that many bytes.
 */

#ifndef TANDEM_H
#define TANDEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The types that ucp_context_h, ucp_worker_h and ucp_ep_h point to. */
struct ucp_context;
struct ucp_worker;
struct ucp_ep;

#define TANDEM_ANY_SOURCE 4294967295

#define TANDEM_ANY_TAG -1

/**
 * The number of bytes in a request that the caller may use. They are aligned to 64 bytes.
 */
#define TANDEM_REQUEST_BYTES 384

typedef enum tandem_status {
    TANDEM_OK = 0,
    /**
     * An invalid argument, such as a null pointer, a wrong size, an unknown rank or an invalid setting.
     */
    TANDEM_ERROR_ARGUMENT = 1,
    /**
     * A datatype is invalid or exceeds a limit.
     */
    TANDEM_ERROR_LAYOUT = 2,
    /**
     * tandem is not the selected PML, UCX is missing, or the call is not supported in this configuration.
     */
    TANDEM_ERROR_UNAVAILABLE = 3,
    /**
     * A message is larger than its receive buffer, or the ranks of a collective passed different sizes.
     */
    TANDEM_ERROR_TRUNCATED = 4,
    /**
     * UCX, a peer or the address exchange failed.
     */
    TANDEM_ERROR_COMMUNICATION = 5,
    /**
     * A bug in tandem. During a transfer a bug aborts the process instead, because your buffers may still be in use.
     */
    TANDEM_ERROR_INTERNAL = 6,
} tandem_status;

typedef enum tandem_operation {
    TANDEM_SUM,
    TANDEM_PROD,
    TANDEM_MIN,
    TANDEM_MAX,
    TANDEM_LOGICAL_AND,
    TANDEM_LOGICAL_OR,
    TANDEM_LOGICAL_XOR,
    TANDEM_BIT_AND,
    TANDEM_BIT_OR,
    TANDEM_BIT_XOR,
} tandem_operation;

typedef enum tandem_scalar {
    TANDEM_INT8,
    TANDEM_UINT8,
    TANDEM_INT16,
    TANDEM_UINT16,
    TANDEM_INT32,
    TANDEM_UINT32,
    TANDEM_INT64,
    TANDEM_UINT64,
    TANDEM_FLOAT,
    TANDEM_DOUBLE,
    TANDEM_FLOAT_COMPLEX,
    TANDEM_DOUBLE_COMPLEX,
} tandem_scalar;

/**
 * A datatype, compiled on first use. Each constructor corresponds to MPI's of the same name, and takes strides and
 * displacements in bytes. Free its result with `tandem_type_free`. The element types may be freed immediately.
 */
typedef struct tandem_datatype tandem_datatype;

/**
 * The group of ranks of a table. The communicator or runtime that the table came from owns it.
 */
typedef struct tandem_group tandem_group;

/**
 * A compiled datatype, shared with the PML and the collectives.
 */
typedef struct tandem_layout tandem_layout;

/**
 * A reduction operator, which any runtime and any thread may use.
 */
typedef struct tandem_operator tandem_operator;

/**
 * A nonblocking send, receive or collective. Only one thread at a time may use it.
 */
typedef struct tandem_request tandem_request;

/**
 * One rank's handle to all ranks of a job.
 *
 * Unless it was opened with `threads`, only one thread at a time may use it and the objects created from it. Every
 * rank calls the collectives in the same order and the same mode, and never from two threads concurrently.
 *
 * A collective is blocking if `request` is null. Otherwise it is nonblocking: you own `*request` until `tandem_wait`,
 * and must not access the buffers until then. Datatypes, operators and arrays of counts may be freed as soon as the
 * call returns.
 */
typedef struct tandem_runtime tandem_runtime;

/**
 * A send or receive that a table has started. Null is one that is complete.
 */
typedef struct tandem_transfer tandem_transfer;

/**
 * The source, tag and size of a received or probed message.
 */
typedef struct tandem_envelope {
    size_t struct_size;
    uint32_t source;
    int32_t tag;
    size_t bytes;
} tandem_envelope;

/**
 * The UCP tags that equal `base` under `mask`. You may set the 40 bits outside the mask. Include `mask` in the tag
 * mask of every receive.
 */
typedef struct tandem_tags {
    size_t struct_size;
    uint64_t base;
    uint64_t mask;
} tandem_tags;

/**
 * The properties of a datatype, from `convert`.
 */
typedef struct tandem_conversion {
    size_t struct_size;
    /**
     * `layout` and `ucp_datatype` are valid until the datatype is freed and every `retain` is matched by a `release`.
     */
    const struct tandem_layout *layout;
    /**
     * The `ucp_datatype_t` of one element.
     */
    uint64_t ucp_datatype;
    /**
     * Add this to a buffer's address when you pass it to UCP with `ucp_datatype`.
     */
    ptrdiff_t ucp_offset;
    /**
     * The packed size of one element, in bytes.
     */
    size_t size;
    /**
     * The distance from one element to the next.
     */
    ptrdiff_t extent;
    /**
     * The offset of an element's lowest byte.
     */
    ptrdiff_t true_lower_bound;
    /**
     * The offset just past its highest byte.
     */
    ptrdiff_t true_upper_bound;
    /**
     * Whether consecutive elements form one contiguous range of bytes, which starts at `true_lower_bound`.
     */
    bool contiguous;
} tandem_conversion;

/**
 * `count` elements at `base`, starting at byte `offset` of their packed representation.
 */
typedef struct tandem_range {
    size_t struct_size;
    const struct tandem_layout *layout;
    void *base;
    size_t count;
    size_t offset;
} tandem_range;

/**
 * A progress callback, which returns its number of events. It runs on any thread that drives progress, on one thread
 * at a time, with no lock held. It may use the table. Progress callbacks are not re-entered, so it must not wait for
 * another one.
 */
typedef unsigned int (*tandem_progress_fn)(void *argument);

/**
 * All that a collective library needs, so that it does not have to link tandem. The table may be copied, and is not
 * freed.
 *
 * It is valid until its communicator is freed or its runtime is closed. Return requests and remove progress callbacks
 * before that. Threads may call concurrently only if `threads` is set. Otherwise calls must be serialized with all
 * other use of tandem, including MPI calls.
 *
 * A `datatype` is an `MPI_Datatype` in a table from `tandem_mpi_table`, and a `tandem_datatype *` in one from
 * `tandem_runtime_table`. Likewise an `op` is an `MPI_Op` or a `tandem_operator *`.
 */
typedef struct tandem_table {
    size_t struct_size;
    /**
     * The first argument of most callbacks.
     */
    const struct tandem_group *group;
    uint32_t rank;
    /**
     * The number of ranks in the group.
     */
    uint32_t ranks;
    /**
     * Whether multiple threads may call concurrently.
     */
    bool threads;
    /**
     * As `tandem_last_error`, for these callbacks.
     */
    const char *(*last_error)(void);
    /**
     * Returns the process's only worker. tandem owns it: do not destroy it or set its active message handlers. Your
     * UCP callbacks may run under tandem's lock, so they must not call this table or MPI.
     */
    enum tandem_status (*worker)(const struct tandem_group *group, struct ucp_worker **worker);
    /**
     * Returns the only endpoint to `rank`, which is created on first use. tandem owns it: do not close it.
     */
    enum tandem_status (*endpoint)(const struct tandem_group *group, uint32_t rank, struct ucp_ep **endpoint);
    /**
     * Collective, and ordered with the group's other collectives. Every rank receives the same range, which no other
     * caller in its process ever receives. A process has 2^23 ranges.
     */
    enum tandem_status (*reserve_tags)(const struct tandem_group *group, struct tandem_tags *tags);
    /**
     * Compiles `datatype`, or finds it in the shared cache. Does not retain the layout.
     */
    enum tandem_status (*convert)(const struct tandem_group *group, void *datatype, struct tandem_conversion *conversion);
    /**
     * Keeps `layout` valid even if its datatype is freed.
     */
    enum tandem_status (*retain)(const struct tandem_layout *layout);
    /**
     * Undoes one `retain`.
     */
    enum tandem_status (*release)(const struct tandem_layout *layout);
    /**
     * Copies `bytes` from `source` to `packed`. Any thread may call `pack`, `unpack` and `copy` at any time.
     */
    enum tandem_status (*pack)(const struct tandem_range *source, void *packed, size_t bytes);
    /**
     * Copies `bytes` from `packed` to `destination`. Does not write the gaps in the layout.
     */
    enum tandem_status (*unpack)(const struct tandem_range *destination, const void *packed, size_t bytes);
    /**
     * Copies `bytes` between two ranges that do not overlap.
     */
    enum tandem_status (*copy)(const struct tandem_range *source, const struct tandem_range *destination, size_t bytes);
    /**
     * Computes `right = left op right` on `count` elements. A user-defined function runs on the calling thread.
     */
    enum tandem_status (*reduce)(const struct tandem_group *group,
                                 void *op,
                                 void *datatype,
                                 const void *left,
                                 void *right,
                                 size_t count);
    /**
     * Acquires a request from the common free list: `bytes` of uninitialized memory, at most `TANDEM_REQUEST_BYTES`,
     * which you own until `return_request`.
     */
    enum tandem_status (*take_request)(const struct tandem_group *group, size_t bytes, void **request);
    /**
     * As `take_request`, for a persistent request. Retains `layout` until the request is returned.
     */
    enum tandem_status (*take_persistent_request)(const struct tandem_group *group,
                                                  size_t bytes,
                                                  const struct tandem_layout *layout,
                                                  void **request);
    /**
     * Releases a request of either kind to the free list.
     */
    enum tandem_status (*return_request)(const struct tandem_group *group, void *request);
    /**
     * Runs one progress iteration: the worker, tandem, the runtime and every progress callback.
     */
    enum tandem_status (*progress)(const struct tandem_group *group);
    /**
     * Drives all progress until `done` returns true. `done` runs on the calling thread. Yields the core if the node is
     * oversubscribed.
     */
    enum tandem_status (*wait)(const struct tandem_group *group, bool (*done)(void *argument), void *argument);
    /**
     * Registers `function` to be called in every progress iteration, also inside MPI's waits. You keep ownership of
     * `argument`.
     */
    enum tandem_status (*add_progress)(const struct tandem_group *group, tandem_progress_fn function, void *argument);
    /**
     * Unregisters `function`. When this returns, no other thread is running it. The function may remove itself.
     */
    enum tandem_status (*remove_progress)(const struct tandem_group *group, tandem_progress_fn function, void *argument);
    /**
     * As `tandem_set_stream`, for `pack`, `unpack`, `copy` and `reduce`, and for the runtime's or MPI's own calls.
     */
    void (*set_stream)(void *stream);
    /**
     * As `tandem_unset_stream`.
     */
    void (*unset_stream)(void);
    /**
     * Returns the context of the worker, for `ucp_mem_map`. tandem owns it.
     */
    enum tandem_status (*context)(const struct tandem_group *group, struct ucp_context **context);
    /**
     * Starts a send of `count` elements on tandem's own transports, which on a node are faster than UCP's. `tag` is in
     * a range that this group has reserved. Messages with one source and tag match in the order of their calls. The
     * buffer is in use until the transfer is complete, and the datatype may be freed earlier.
     */
    enum tandem_status (*start_send)(const struct tandem_group *group,
                                     const void *buffer,
                                     size_t count,
                                     void *datatype,
                                     uint32_t destination,
                                     uint64_t tag,
                                     struct tandem_transfer **transfer);
    /**
     * Starts a receive of at most `count` elements from `start_send`. There are no wildcards.
     */
    enum tandem_status (*start_receive)(const struct tandem_group *group,
                                        void *buffer,
                                        size_t count,
                                        void *datatype,
                                        uint32_t source,
                                        uint64_t tag,
                                        struct tandem_transfer **transfer);
    /**
     * As `start_receive`, but stores `incoming op operand`, where possible as the data arrives. `operand` may be
     * `buffer`. Both buffers, `op` and `datatype` are in use until `finish_transfer`, which runs a user-defined `op`.
     */
    enum tandem_status (*start_reducing_receive)(const struct tandem_group *group,
                                                 void *op,
                                                 const void *operand,
                                                 void *buffer,
                                                 size_t count,
                                                 void *datatype,
                                                 uint32_t source,
                                                 uint64_t tag,
                                                 struct tandem_transfer **transfer);
    /**
     * Drives progress once if the transfer is incomplete. Returns true if `finish_transfer` would not wait.
     */
    bool (*test_transfer)(struct tandem_transfer *transfer);
    /**
     * Completes a receive that has not matched, with its buffer unchanged. Has no effect on any other transfer.
     */
    void (*cancel_transfer)(struct tandem_transfer *transfer);
    /**
     * Waits for the transfer, releases it and returns its result. Call it once for each transfer, on one thread.
     */
    enum tandem_status (*finish_transfer)(struct tandem_transfer *transfer);
} tandem_table;

/**
 * A field that is zero has its default value. The callbacks must stay valid until the runtime is closed.
 */
typedef struct tandem_config {
    size_t struct_size;
    uint32_t rank;
    /**
     * The number of ranks in the job.
     */
    uint32_t ranks;
    /**
     * An out-of-band allgather: it writes the `bytes` at `send` of every rank to `receive` in rank order, and returns
     * 0. Only opening and closing call it, on the calling thread. It must not call tandem on this runtime.
     */
    int (*exchange)(void *user, const void *send, void *receive, size_t bytes);
    /**
     * Optional: your runtime's progress function, which a waiting thread calls periodically.
     */
    void (*progress)(void *user);
    /**
     * Passed to both callbacks.
     */
    void *user;
    /**
     * Whether multiple threads may call tandem concurrently.
     */
    bool threads;
    /**
     * Ranks with the same host name communicate through shared memory. The default is the system's host name.
     */
    const char *host;
    /**
     * The directory of UCX and UCC, used unless the process has already loaded them. The default is the dynamic
     * loader's search path, then the prefix of a `ucx_info` on PATH, then the private installation of `tandem demo`.
     */
    const char *library_folder;
    /**
     * `setting_count` strings of the form NAME=VALUE, such as "transports=rc,sm,self" or "ucx=RNDV_THRESH=64k".
     * "ucx" and "ucc" may be repeated.
     */
    const char *const *settings;
    size_t setting_count;
} tandem_config;

/**
 * The type of `tandem_mpi_table`, for `dlsym(RTLD_DEFAULT, "tandem_mpi_table")` after `MPI_Init`.
 */
typedef enum tandem_status (*tandem_mpi_table_fn)(void *mpi_comm, struct tandem_table *table);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Completes when every rank has called it.
 *
 * # Safety
 * `runtime` is open.
 */
enum tandem_status tandem_barrier(const struct tandem_runtime *runtime, struct tandem_request **request);

/**
 * Copies the root's buffer to every rank.
 *
 * # Safety
 * The handles are valid, and the buffers stay valid until the collective completes.
 */
enum tandem_status tandem_broadcast(const struct tandem_runtime *runtime,
                                    void *buffer,
                                    size_t count,
                                    const struct tandem_datatype *datatype,
                                    uint32_t root,
                                    struct tandem_request **request);

/**
 * The root receives `receive_count` elements from each rank. Other ranks' receive arguments are ignored. In every
 * gather, scatter and allgather, a rank's local buffer may be its block of the other buffer (in place).
 *
 * # Safety
 * The handles are valid, and the buffers stay valid until the collective completes.
 */
enum tandem_status tandem_gather(const struct tandem_runtime *runtime,
                                 const void *send,
                                 size_t send_count,
                                 const struct tandem_datatype *send_type,
                                 void *receive,
                                 size_t receive_count,
                                 const struct tandem_datatype *receive_type,
                                 uint32_t root,
                                 struct tandem_request **request);

/**
 * As `tandem_gather`, with each rank's count and its displacement in elements.
 *
 * # Safety
 * The handles are valid, and the buffers stay valid until the collective completes.
 */
enum tandem_status tandem_gatherv(const struct tandem_runtime *runtime,
                                  const void *send,
                                  size_t send_count,
                                  const struct tandem_datatype *send_type,
                                  void *receive,
                                  const size_t *counts,
                                  const size_t *displacements,
                                  const struct tandem_datatype *receive_type,
                                  uint32_t root,
                                  struct tandem_request **request);

/**
 * The root sends `send_count` elements to each rank. Other ranks' send arguments are ignored.
 *
 * # Safety
 * The handles are valid, and the buffers stay valid until the collective completes.
 */
enum tandem_status tandem_scatter(const struct tandem_runtime *runtime,
                                  const void *send,
                                  size_t send_count,
                                  const struct tandem_datatype *send_type,
                                  void *receive,
                                  size_t receive_count,
                                  const struct tandem_datatype *receive_type,
                                  uint32_t root,
                                  struct tandem_request **request);

/**
 * As `tandem_scatter`, with each rank's count and its displacement in elements.
 *
 * # Safety
 * The handles are valid, and the buffers stay valid until the collective completes.
 */
enum tandem_status tandem_scatterv(const struct tandem_runtime *runtime,
                                   const void *send,
                                   const size_t *counts,
                                   const size_t *displacements,
                                   const struct tandem_datatype *send_type,
                                   void *receive,
                                   size_t receive_count,
                                   const struct tandem_datatype *receive_type,
                                   uint32_t root,
                                   struct tandem_request **request);

/**
 * Every rank receives `receive_count` elements from each rank.
 *
 * # Safety
 * The handles are valid, and the buffers stay valid until the collective completes.
 */
enum tandem_status tandem_allgather(const struct tandem_runtime *runtime,
                                    const void *send,
                                    size_t send_count,
                                    const struct tandem_datatype *send_type,
                                    void *receive,
                                    size_t receive_count,
                                    const struct tandem_datatype *receive_type,
                                    struct tandem_request **request);

/**
 * As `tandem_allgather`, with each rank's count and its displacement in elements.
 *
 * # Safety
 * The handles are valid, and the buffers stay valid until the collective completes.
 */
enum tandem_status tandem_allgatherv(const struct tandem_runtime *runtime,
                                     const void *send,
                                     size_t send_count,
                                     const struct tandem_datatype *send_type,
                                     void *receive,
                                     const size_t *counts,
                                     const size_t *displacements,
                                     const struct tandem_datatype *receive_type,
                                     struct tandem_request **request);

/**
 * Block `j` of rank `i` becomes block `i` of rank `j`. The counts are per block. `send` and `receive` do not overlap.
 *
 * # Safety
 * The handles are valid, and the buffers stay valid until the collective completes.
 */
enum tandem_status tandem_alltoall(const struct tandem_runtime *runtime,
                                   const void *send,
                                   size_t send_count,
                                   const struct tandem_datatype *send_type,
                                   void *receive,
                                   size_t receive_count,
                                   const struct tandem_datatype *receive_type,
                                   struct tandem_request **request);

/**
 * As `tandem_alltoall`, with each block's count and its displacement in elements.
 *
 * # Safety
 * The handles are valid, and the buffers stay valid until the collective completes.
 */
enum tandem_status tandem_alltoallv(const struct tandem_runtime *runtime,
                                    const void *send,
                                    const size_t *send_counts,
                                    const size_t *send_displacements,
                                    const struct tandem_datatype *send_type,
                                    void *receive,
                                    const size_t *receive_counts,
                                    const size_t *receive_displacements,
                                    const struct tandem_datatype *receive_type,
                                    struct tandem_request **request);

/**
 * Every rank receives the reduction over all ranks. In every reduction, `input` may equal `output`, and all ranks pass
 * the same layout and operator.
 *
 * # Safety
 * The handles are valid, and the buffers stay valid until the collective completes.
 */
enum tandem_status tandem_allreduce(const struct tandem_runtime *runtime,
                                    const void *input,
                                    void *output,
                                    size_t count,
                                    const struct tandem_datatype *datatype,
                                    const struct tandem_operator *op,
                                    struct tandem_request **request);

/**
 * The root receives the reduction over all ranks. Other ranks ignore `output`.
 *
 * # Safety
 * The handles are valid, and the buffers stay valid until the collective completes.
 */
enum tandem_status tandem_reduce(const struct tandem_runtime *runtime,
                                 const void *input,
                                 void *output,
                                 size_t count,
                                 const struct tandem_datatype *datatype,
                                 const struct tandem_operator *op,
                                 uint32_t root,
                                 struct tandem_request **request);

/**
 * Each rank receives the reduction over the ranks up to and including itself.
 *
 * # Safety
 * The handles are valid, and the buffers stay valid until the collective completes.
 */
enum tandem_status tandem_scan(const struct tandem_runtime *runtime,
                               const void *input,
                               void *output,
                               size_t count,
                               const struct tandem_datatype *datatype,
                               const struct tandem_operator *op,
                               struct tandem_request **request);

/**
 * Each rank receives the reduction over the lower ranks. Rank 0 ignores `output`.
 *
 * # Safety
 * The handles are valid, and the buffers stay valid until the collective completes.
 */
enum tandem_status tandem_exscan(const struct tandem_runtime *runtime,
                                 const void *input,
                                 void *output,
                                 size_t count,
                                 const struct tandem_datatype *datatype,
                                 const struct tandem_operator *op,
                                 struct tandem_request **request);

/**
 * Reduces over all ranks. Rank 0 receives the first `counts[0]` elements, rank 1 the next `counts[1]`, and so on.
 *
 * # Safety
 * The handles are valid, and the buffers stay valid until the collective completes.
 */
enum tandem_status tandem_reduce_scatter(const struct tandem_runtime *runtime,
                                         const void *input,
                                         void *output,
                                         const size_t *counts,
                                         const struct tandem_datatype *datatype,
                                         const struct tandem_operator *op,
                                         struct tandem_request **request);

/**
 * A basic type of `size` bytes.
 *
 * # Safety
 * `runtime` is open.
 */
enum tandem_status tandem_type_bytes(const struct tandem_runtime *runtime,
                                     size_t size,
                                     struct tandem_datatype **datatype);

/**
 * `count` blocks of `block_length` elements, `stride` bytes apart.
 *
 * # Safety
 * `runtime` is open and `element` is valid.
 */
enum tandem_status tandem_type_hvector(const struct tandem_runtime *runtime,
                                       size_t count,
                                       size_t block_length,
                                       ptrdiff_t stride,
                                       const struct tandem_datatype *element,
                                       struct tandem_datatype **datatype);

/**
 * `count` blocks, each with its own number of elements and displacement.
 *
 * # Safety
 * `runtime` is open, `element` is valid, and each array has `count` items.
 */
enum tandem_status tandem_type_hindexed(const struct tandem_runtime *runtime,
                                        size_t count,
                                        const size_t *block_lengths,
                                        const ptrdiff_t *displacements,
                                        const struct tandem_datatype *element,
                                        struct tandem_datatype **datatype);

/**
 * `count` blocks, each with its own type. The extent is not padded: set it to the struct's `sizeof` with
 * `tandem_type_resized`.
 *
 * # Safety
 * `runtime` is open, the elements are valid, and each array has `count` items.
 */
enum tandem_status tandem_type_struct(const struct tandem_runtime *runtime,
                                      size_t count,
                                      const size_t *block_lengths,
                                      const ptrdiff_t *displacements,
                                      struct tandem_datatype *const *elements,
                                      struct tandem_datatype **datatype);

/**
 * A subarray of a row-major array. `sizes`, `subsizes` and `starts` are in elements.
 *
 * # Safety
 * `runtime` is open, `element` is valid, and each array has `dimensions` items.
 */
enum tandem_status tandem_type_subarray(const struct tandem_runtime *runtime,
                                        size_t dimensions,
                                        const size_t *sizes,
                                        const size_t *subsizes,
                                        const size_t *starts,
                                        const struct tandem_datatype *element,
                                        struct tandem_datatype **datatype);

/**
 * The typemap of `element` with a new lower bound and extent.
 *
 * # Safety
 * `runtime` is open and `element` is valid.
 */
enum tandem_status tandem_type_resized(const struct tandem_runtime *runtime,
                                       ptrdiff_t lower_bound,
                                       ptrdiff_t extent,
                                       const struct tandem_datatype *element,
                                       struct tandem_datatype **datatype);

/**
 * Frees a datatype, before or after its runtime is closed. Requests that use it are not affected.
 *
 * # Safety
 * `datatype` is valid, no call is using it, and it is not used again.
 */
enum tandem_status tandem_type_free(struct tandem_datatype *datatype);

/**
 * Creates the operator for a `tandem_operation` on a `tandem_scalar`. It is valid for any datatype that consists of
 * that scalar type.
 *
 * # Safety
 * You own `*op` until `tandem_operator_free`.
 */
enum tandem_status tandem_operator_builtin(int operation, int scalar, struct tandem_operator **op);

/**
 * Creates a user-defined associative operator. `function` computes `right = left op right` on `count` elements in the
 * layout of their datatype. It runs on the calling thread in a blocking reduction, and on any thread that drives
 * progress in a nonblocking one.
 *
 * # Safety
 * You own `*op` until `tandem_operator_free`, and `user` stays valid until the operator's last reduction completes.
 */
enum tandem_status tandem_operator_custom(void (*function)(void *user, const void *left, void *right, size_t count),
                                          void *user,
                                          bool commutative,
                                          struct tandem_operator **op);

/**
 * Frees an operator. Requests that use it are not affected.
 *
 * # Safety
 * `op` is valid, no call is using it, and it is not used again.
 */
enum tandem_status tandem_operator_free(struct tandem_operator *op);

/**
 * Returns when `buffer` may be modified. `tag` is not negative. Messages between two ranks are matched in order.
 *
 * # Safety
 * The handles are valid and the buffer is readable.
 */
enum tandem_status tandem_send(const struct tandem_runtime *runtime,
                               const void *buffer,
                               size_t count,
                               const struct tandem_datatype *datatype,
                               uint32_t destination,
                               int32_t tag);

/**
 * Waits for a message. `source` and `tag` may be wildcards, and `envelope` may be null.
 *
 * # Safety
 * The handles are valid and the buffer is writable.
 */
enum tandem_status tandem_receive(const struct tandem_runtime *runtime,
                                  void *buffer,
                                  size_t count,
                                  const struct tandem_datatype *datatype,
                                  uint32_t source,
                                  int32_t tag,
                                  struct tandem_envelope *envelope);

/**
 * Starts a send. You own `*request` until `tandem_wait`.
 *
 * # Safety
 * The handles are valid, and `buffer` is not modified until `tandem_wait` returns.
 */
enum tandem_status tandem_start_send(const struct tandem_runtime *runtime,
                                     const void *buffer,
                                     size_t count,
                                     const struct tandem_datatype *datatype,
                                     uint32_t destination,
                                     int32_t tag,
                                     struct tandem_request **request);

/**
 * Starts a receive. You own `*request` until `tandem_wait`.
 *
 * # Safety
 * The handles are valid, and `buffer` is not accessed until `tandem_wait` returns.
 */
enum tandem_status tandem_start_receive(const struct tandem_runtime *runtime,
                                        void *buffer,
                                        size_t count,
                                        const struct tandem_datatype *datatype,
                                        uint32_t source,
                                        int32_t tag,
                                        struct tandem_request **request);

/**
 * Drives progress once, and sets `*done` if the request is complete. You must still call `tandem_wait`.
 *
 * # Safety
 * `request` belongs to `runtime`, and has not been passed to `tandem_wait`.
 */
enum tandem_status tandem_test(const struct tandem_runtime *runtime, struct tandem_request *request, bool *done);

/**
 * Completes an unmatched receive with 0 bytes. Has no effect on any other request. You must still call `tandem_wait`.
 * `tandem_was_cancelled` distinguishes a cancelled receive from one that matched an empty message.
 *
 * # Safety
 * `request` belongs to `runtime`, and has not been passed to `tandem_wait`.
 */
enum tandem_status tandem_cancel(const struct tandem_runtime *runtime, struct tandem_request *request);

/**
 * Waits for completion, and sets `*cancelled` if `tandem_cancel` caused it. You must still call `tandem_wait`.
 *
 * # Safety
 * `request` belongs to `runtime`, and has not been passed to `tandem_wait`.
 */
enum tandem_status tandem_was_cancelled(const struct tandem_runtime *runtime,
                                        struct tandem_request *request,
                                        bool *cancelled);

/**
 * Waits for a request and frees it, even if the transfer failed. A receive fills `envelope`, which may be null.
 *
 * # Safety
 * `request` belongs to `runtime`, and has not been passed to `tandem_wait`.
 */
enum tandem_status tandem_wait(const struct tandem_runtime *runtime,
                               struct tandem_request *request,
                               struct tandem_envelope *envelope);

/**
 * Drives progress once, and sets `*found` if a receive would match a message now. `envelope` may be null.
 *
 * # Safety
 * `runtime` is open.
 */
enum tandem_status tandem_probe(const struct tandem_runtime *runtime,
                                uint32_t source,
                                int32_t tag,
                                bool *found,
                                struct tandem_envelope *envelope);

/**
 * Fills `table` for an intracommunicator of a running Open MPI job. The call is local, and any thread that may call
 * MPI may make it. Fails with `TANDEM_ERROR_UNAVAILABLE` if tandem is not the job's PML.
 *
 * # Safety
 * `mpi_comm` is the `MPI_Comm` handle itself, not its address. You keep ownership of it.
 */
enum tandem_status tandem_mpi_table(void *mpi_comm, struct tandem_table *table);

/**
 * Collective: creates the worker and exchanges addresses. You own `*runtime` until `tandem_runtime_close`. An error on
 * one rank fails the call on all ranks, unless that rank's `struct_size`, `ranks` or `exchange` is invalid. The call
 * sets environment variables for UCX and UCC, so no other thread may modify the environment meanwhile.
 *
 * # Safety
 * The strings in `config` are valid during the call.
 */
enum tandem_status tandem_runtime_open(const struct tandem_config *config, struct tandem_runtime **runtime);

/**
 * Collective: delivers the messages in flight and closes the connections. Frees `runtime` even if it fails.
 *
 * # Safety
 * Every request has been waited for, and no other thread uses the runtime. Its datatypes may afterwards only be freed.
 */
enum tandem_status tandem_runtime_close(struct tandem_runtime *runtime);

/**
 * Fills `table` for a collective library. The call is local.
 *
 * # Safety
 * `runtime` is open, and the table is used only while it is.
 */
enum tandem_status tandem_runtime_table(const struct tandem_runtime *runtime, struct tandem_table *table);

/**
 * Returns the message of this thread's last failed call. tandem owns the string, which is valid until the thread's
 * next failed call. Any thread may call this function.
 */
const char *tandem_last_error(void);

/**
 * Orders each later operation of this thread on GPU buffers, in any runtime, after the work that is enqueued on
 * `stream` when the operation starts. `stream` is a `cudaStream_t` or `CUstream`; null is the legacy default stream.
 *
 * # Safety
 * `stream` belongs to the buffers' CUDA context, and is valid whenever this thread starts such an operation.
 */
void tandem_set_stream(void *stream);

/**
 * Makes this thread use the `stream` setting again.
 */
void tandem_unset_stream(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TANDEM_H */
