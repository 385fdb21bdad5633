/* The C API of tandem, generated from capi/src by cbindgen.
 *
 * A call returns TANDEM_OK, or else leaves a message for tandem_last_error() and writes no result unless it says so.
 * Set a struct's `struct_size` to its sizeof before you pass it. Pointers must not be null unless a call says so.
 */

#ifndef TANDEM_H
#define TANDEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* What ucp_worker_h and ucp_ep_h point to. */
struct ucp_worker;
struct ucp_ep;

#define TANDEM_ANY_SOURCE 4294967295

#define TANDEM_ANY_TAG -1

/**
 * The bytes of a request that are yours. They are aligned to 64.
 */
#define TANDEM_REQUEST_BYTES 384

typedef enum tandem_status {
    TANDEM_OK = 0,
    /**
     * A null pointer, a wrong size, an unknown rank, a bad setting or the like.
     */
    TANDEM_ERROR_ARGUMENT = 1,
    TANDEM_ERROR_LAYOUT = 2,
    /**
     * tandem is not the PML, UCX is missing, or the call cannot be served here.
     */
    TANDEM_ERROR_UNAVAILABLE = 3,
    /**
     * A message does not fit its buffer.
     */
    TANDEM_ERROR_TRUNCATED = 4,
    /**
     * UCX, a peer or the address exchange failed.
     */
    TANDEM_ERROR_COMMUNICATION = 5,
    /**
     * A fault in tandem. One inside a transfer aborts the process, since your memory may still be in use.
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
 * A layout, translated on first use. Each constructor is like MPI's of the same name, counts strides and
 * displacements in bytes, and gives you a result to free with `tandem_type_free`. The parts stay yours, and may be
 * freed at once.
 */
typedef struct tandem_datatype tandem_datatype;

/**
 * The ranks that a table serves. It belongs to the communicator or runtime that gave the table.
 */
typedef struct tandem_group tandem_group;

/**
 * A translated datatype, shared with the PML and the collectives.
 */
typedef struct tandem_layout tandem_layout;

/**
 * A reduction, which any runtime and any thread may use.
 */
typedef struct tandem_operator tandem_operator;

/**
 * A send, receive or collective in flight, from the common free-list. One thread at a time uses it.
 */
typedef struct tandem_request tandem_request;

/**
 * All ranks of a job, as one of them sees it.
 *
 * Unless it was opened with `threads`, one thread at a time uses it and everything made from it. Every rank calls
 * its collectives in the same order and the same form, and never from two threads at once.
 *
 * Given a null `request`, a collective blocks. Otherwise it starts: you own `*request` until `tandem_wait`, and leave
 * the buffers alone that long. Datatypes, operators and arrays of counts may be freed as soon as the call returns.
 */
typedef struct tandem_runtime tandem_runtime;

/**
 * What was received, or what a probe found.
 */
typedef struct tandem_envelope {
    size_t struct_size;
    uint32_t source;
    int32_t tag;
    size_t bytes;
} tandem_envelope;

/**
 * The UCP tags that equal `base` under `mask`. The 40 bits outside the mask are yours. Include `mask` in the tag
 * mask of every receive.
 */
typedef struct tandem_tags {
    size_t struct_size;
    uint64_t base;
    uint64_t mask;
} tandem_tags;

/**
 * What `convert` says about a datatype.
 */
typedef struct tandem_conversion {
    size_t struct_size;
    /**
     * Valid, as is `ucp_datatype`, until the datatype is freed and every `retain` has had its `release`.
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
     * The packed bytes of one element.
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
     * Whether any number of elements are one run of bytes, which starts at `true_lower_bound`.
     */
    bool contiguous;
} tandem_conversion;

/**
 * `count` elements at `base`, from byte `offset` of their packed form on.
 */
typedef struct tandem_range {
    size_t struct_size;
    const struct tandem_layout *layout;
    void *base;
    size_t count;
    size_t offset;
} tandem_range;

/**
 * Returns its number of events. It runs on whichever thread drives progress, one at a time, with no lock held.
 * It may use the table, but is not re-entered, so it must not wait for another progress function.
 */
typedef unsigned int (*tandem_progress_fn)(void *argument);

/**
 * Everything that a library needs, so it links nothing. The table may be copied, and needs no release.
 *
 * It is valid until its communicator is freed or its runtime closed. Return requests and remove progress
 * functions before that. Threads may call at once only if `threads` is set. Otherwise they take turns with all
 * other use of tandem, MPI calls included.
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
    uint32_t ranks;
    bool threads;
    /**
     * As `tandem_last_error`, for these callbacks.
     */
    const char *(*last_error)(void);
    /**
     * The process's one worker. It is tandem's: do not destroy it, nor set its active message handlers.
     * Your UCP callbacks may run under tandem's lock, so they must not call this table or MPI.
     */
    enum tandem_status (*worker)(const struct tandem_group *group, struct ucp_worker **worker);
    /**
     * The one endpoint to `rank`, opened on first use. It is tandem's: do not close it.
     */
    enum tandem_status (*endpoint)(const struct tandem_group *group, uint32_t rank, struct ucp_ep **endpoint);
    /**
     * Collective, in order with the group's other collectives. Every rank gets the same range, which nobody
     * else in its process ever gets. A process has 2^23 ranges.
     */
    enum tandem_status (*reserve_tags)(const struct tandem_group *group, struct tandem_tags *tags);
    /**
     * Translates `datatype`, or finds the translation that another user made. It does not retain.
     */
    enum tandem_status (*convert)(const struct tandem_group *group, void *datatype, struct tandem_conversion *conversion);
    /**
     * Keeps a layout alive even if its datatype is freed.
     */
    enum tandem_status (*retain)(const struct tandem_layout *layout);
    /**
     * Undoes one `retain`.
     */
    enum tandem_status (*release)(const struct tandem_layout *layout);
    /**
     * Copies `bytes` of a range to `packed`. Any thread may call `pack`, `unpack` and `copy` at any time.
     */
    enum tandem_status (*pack)(const struct tandem_range *from, void *packed, size_t bytes);
    /**
     * Copies `bytes` from `packed` into a range. It writes no gap.
     */
    enum tandem_status (*unpack)(const struct tandem_range *to, const void *packed, size_t bytes);
    /**
     * Copies `bytes` between two ranges that do not overlap.
     */
    enum tandem_status (*copy)(const struct tandem_range *from, const struct tandem_range *to, size_t bytes);
    /**
     * Computes `right = left op right` on `count` elements. A user's function runs on this thread.
     */
    enum tandem_status (*reduce)(const struct tandem_group *group,
                                 void *op,
                                 void *datatype,
                                 const void *left,
                                 void *right,
                                 size_t count);
    /**
     * Takes a request from the common free-list: `bytes` of uninitialised memory, at most
     * `TANDEM_REQUEST_BYTES`, that are yours until `return_request`.
     */
    enum tandem_status (*take_request)(const struct tandem_group *group, size_t bytes, void **request);
    /**
     * As `take_request`, for a request that is started many times. It retains `layout` until it is returned.
     */
    enum tandem_status (*take_persistent_request)(const struct tandem_group *group,
                                                  size_t bytes,
                                                  const struct tandem_layout *layout,
                                                  void **request);
    /**
     * Gives either kind of request back.
     */
    enum tandem_status (*return_request)(const struct tandem_group *group, void *request);
    /**
     * Drives one turn of all progress: the worker's, tandem's, the runtime's and every progress function.
     */
    enum tandem_status (*progress)(const struct tandem_group *group);
    /**
     * Drives all progress until `done`, which runs on this thread, returns true. It yields a crowded core.
     */
    enum tandem_status (*wait)(const struct tandem_group *group, bool (*done)(void *argument), void *argument);
    /**
     * Has `function` called on every turn of progress, also inside MPI's waits. `argument` stays yours.
     */
    enum tandem_status (*add_progress)(const struct tandem_group *group, tandem_progress_fn function, void *argument);
    /**
     * Once this returns, no other thread is inside `function`. The function may remove itself.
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
} tandem_table;

/**
 * Fields that you leave zero take their default. The callbacks are kept until the runtime is closed.
 */
typedef struct tandem_config {
    size_t struct_size;
    uint32_t rank;
    uint32_t ranks;
    /**
     * An allgather by your own means: it writes every rank's `bytes` to `all` in rank order, and returns 0.
     * Only opening and closing call it, on their own thread. It must not call tandem on this runtime.
     */
    int (*exchange)(void *user, const void *own, void *all, size_t bytes);
    /**
     * Optional: your own progress, which a waiting thread calls now and then.
     */
    void (*progress)(void *user);
    /**
     * Passed to both callbacks.
     */
    void *user;
    /**
     * Whether threads may call at once.
     */
    bool threads;
    /**
     * Ranks with one host name talk through shared memory. The default is the system's name.
     */
    const char *host;
    /**
     * The folder of UCX and UCC, unless the process has loaded them. The default is the loader's path, then the
     * prefix of a `ucx_info` on PATH, then the private installation of `tandem demo`.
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
 * Ends once every rank has called it.
 *
 * # Safety
 * The handles are live, and the buffers are valid until it has ended.
 */
enum tandem_status tandem_barrier(const struct tandem_runtime *runtime, struct tandem_request **request);

/**
 * Copies the root's buffer to every rank.
 *
 * # Safety
 * The handles are live, and the buffers are valid until it has ended.
 */
enum tandem_status tandem_broadcast(const struct tandem_runtime *runtime,
                                    void *buffer,
                                    size_t count,
                                    const struct tandem_datatype *datatype,
                                    uint32_t root,
                                    struct tandem_request **request);

/**
 * The root receives `receive_count` elements from each rank. Other ranks' receive arguments are ignored.
 * Here and in the other gathers and scatters, a rank's own block may be its very place among all the blocks.
 *
 * # Safety
 * The handles are live, and the buffers are valid until it has ended.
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
 * The handles are live, and the buffers are valid until it has ended.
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
 * The handles are live, and the buffers are valid until it has ended.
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
 * The handles are live, and the buffers are valid until it has ended.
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
 * The handles are live, and the buffers are valid until it has ended.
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
 * The handles are live, and the buffers are valid until it has ended.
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
 * Block `j` of rank `i` becomes block `i` of rank `j`. The counts are those of one block. The sides do not overlap.
 *
 * # Safety
 * The handles are live, and the buffers are valid until it has ended.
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
 * The handles are live, and the buffers are valid until it has ended.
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
 * Every rank gets the reduction over all ranks. In every reduction, `input` may equal `output`, and all ranks pass
 * the same layout and operator.
 *
 * # Safety
 * The handles are live, and the buffers are valid until it has ended.
 */
enum tandem_status tandem_allreduce(const struct tandem_runtime *runtime,
                                    const void *input,
                                    void *output,
                                    size_t count,
                                    const struct tandem_datatype *datatype,
                                    const struct tandem_operator *op,
                                    struct tandem_request **request);

/**
 * The root gets the reduction over all ranks. Other ranks ignore `output`.
 *
 * # Safety
 * The handles are live, and the buffers are valid until it has ended.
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
 * Each rank gets the reduction over the ranks up to and including itself.
 *
 * # Safety
 * The handles are live, and the buffers are valid until it has ended.
 */
enum tandem_status tandem_scan(const struct tandem_runtime *runtime,
                               const void *input,
                               void *output,
                               size_t count,
                               const struct tandem_datatype *datatype,
                               const struct tandem_operator *op,
                               struct tandem_request **request);

/**
 * Each rank gets the reduction over the ranks before it. Rank 0 ignores `output`.
 *
 * # Safety
 * The handles are live, and the buffers are valid until it has ended.
 */
enum tandem_status tandem_exscan(const struct tandem_runtime *runtime,
                                 const void *input,
                                 void *output,
                                 size_t count,
                                 const struct tandem_datatype *datatype,
                                 const struct tandem_operator *op,
                                 struct tandem_request **request);

/**
 * Reduces over all ranks. Rank 0 gets the first `counts[0]` elements, rank 1 the next `counts[1]`, and so on.
 *
 * # Safety
 * The handles are live, and the buffers are valid until it has ended.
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
 * `runtime` is open and `element` is live.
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
 * `runtime` is open, `element` is live, and each array has `count` items.
 */
enum tandem_status tandem_type_hindexed(const struct tandem_runtime *runtime,
                                        size_t count,
                                        const size_t *block_lengths,
                                        const ptrdiff_t *displacements,
                                        const struct tandem_datatype *element,
                                        struct tandem_datatype **datatype);

/**
 * `count` blocks, each of its own type. The extent is not padded: give it a `sizeof` with `tandem_type_resized`.
 *
 * # Safety
 * `runtime` is open, the elements are live, and each array has `count` items.
 */
enum tandem_status tandem_type_struct(const struct tandem_runtime *runtime,
                                      size_t count,
                                      const size_t *block_lengths,
                                      const ptrdiff_t *displacements,
                                      struct tandem_datatype *const *elements,
                                      struct tandem_datatype **datatype);

/**
 * A box inside an array whose last index varies fastest. Sizes and starts count elements.
 *
 * # Safety
 * `runtime` is open, `element` is live, and each array has `dimensions` items.
 */
enum tandem_status tandem_type_subarray(const struct tandem_runtime *runtime,
                                        size_t dimensions,
                                        const size_t *sizes,
                                        const size_t *subsizes,
                                        const size_t *starts,
                                        const struct tandem_datatype *element,
                                        struct tandem_datatype **datatype);

/**
 * The bytes of `element` with other bounds.
 *
 * # Safety
 * `runtime` is open and `element` is live.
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
 * It is live, no call is using it, and it is not used again.
 */
enum tandem_status tandem_type_free(struct tandem_datatype *datatype);

/**
 * A `tandem_operation` on a `tandem_scalar`. It suits any datatype that consists of that scalar.
 *
 * # Safety
 * You own `*op` until `tandem_operator_free`.
 */
enum tandem_status tandem_operator_builtin(int operation, int scalar, struct tandem_operator **op);

/**
 * Your own associative operation. `function` computes `right = left op right` on `count` elements in the layout of
 * their datatype, on the thread that called a blocking reduction, or on any that drives a started one.
 *
 * # Safety
 * You own `*op` until `tandem_operator_free`, and `user` stays valid until its last reduction has ended.
 */
enum tandem_status tandem_operator_custom(void (*function)(void *user, const void *left, void *right, size_t count),
                                          void *user,
                                          bool commutative,
                                          struct tandem_operator **op);

/**
 * Frees an operator. Requests that use it are not affected.
 *
 * # Safety
 * It is live, no call is using it, and it is not used again.
 */
enum tandem_status tandem_operator_free(struct tandem_operator *op);

/**
 * Returns once the buffer may be changed. Tags are not negative. Messages between two ranks arrive in order.
 *
 * # Safety
 * The handles are live and the buffer is readable.
 */
enum tandem_status tandem_send(const struct tandem_runtime *runtime,
                               const void *buffer,
                               size_t count,
                               const struct tandem_datatype *datatype,
                               uint32_t to,
                               int32_t tag);

/**
 * Waits for a message. `from` and `tag` may be wildcards, and `envelope` may be null.
 *
 * # Safety
 * The handles are live and the buffer is writable.
 */
enum tandem_status tandem_receive(const struct tandem_runtime *runtime,
                                  void *buffer,
                                  size_t count,
                                  const struct tandem_datatype *datatype,
                                  uint32_t from,
                                  int32_t tag,
                                  struct tandem_envelope *envelope);

/**
 * Starts a send. You own `*request` until `tandem_wait`.
 *
 * # Safety
 * The handles are live, and the buffer stays unchanged until the wait.
 */
enum tandem_status tandem_start_send(const struct tandem_runtime *runtime,
                                     const void *buffer,
                                     size_t count,
                                     const struct tandem_datatype *datatype,
                                     uint32_t to,
                                     int32_t tag,
                                     struct tandem_request **request);

/**
 * Starts a receive. You own `*request` until `tandem_wait`.
 *
 * # Safety
 * The handles are live, and the buffer is left alone until the wait.
 */
enum tandem_status tandem_start_receive(const struct tandem_runtime *runtime,
                                        void *buffer,
                                        size_t count,
                                        const struct tandem_datatype *datatype,
                                        uint32_t from,
                                        int32_t tag,
                                        struct tandem_request **request);

/**
 * Drives progress once, and says whether `tandem_wait` would return at once. The request stays yours.
 *
 * # Safety
 * `request` is that runtime's and has not been waited for.
 */
enum tandem_status tandem_test(const struct tandem_runtime *runtime, struct tandem_request *request, bool *done);

/**
 * Ends a receive that nothing has matched, with no bytes. Any other request runs on. Wait for it either way.
 * `tandem_was_cancelled` tells such a receive from one that took an empty message.
 *
 * # Safety
 * `request` is that runtime's and has not been waited for.
 */
enum tandem_status tandem_cancel(const struct tandem_runtime *runtime, struct tandem_request *request);

/**
 * Waits for a request's end, and says whether `tandem_cancel` brought it about. The request stays yours.
 *
 * # Safety
 * `request` is that runtime's and has not been waited for.
 */
enum tandem_status tandem_was_cancelled(const struct tandem_runtime *runtime,
                                        struct tandem_request *request,
                                        bool *cancelled);

/**
 * Waits for a request and frees it, even if the transfer failed. A receive fills `envelope`, which may be null.
 *
 * # Safety
 * `request` is that runtime's and has not been waited for.
 */
enum tandem_status tandem_wait(const struct tandem_runtime *runtime,
                               struct tandem_request *request,
                               struct tandem_envelope *envelope);

/**
 * Drives progress once, and says whether a receive would find a message. `envelope` may be null.
 *
 * # Safety
 * `runtime` is open.
 */
enum tandem_status tandem_probe(const struct tandem_runtime *runtime,
                                uint32_t from,
                                int32_t tag,
                                bool *found,
                                struct tandem_envelope *envelope);

/**
 * Fills `table` for an intracommunicator of a running Open MPI job. It is local, and any thread that may call MPI
 * may call it. Fails with `TANDEM_ERROR_UNAVAILABLE` if tandem is not the job's PML.
 *
 * # Safety
 * `mpi_comm` is the `MPI_Comm` itself, not its address, and stays yours.
 */
enum tandem_status tandem_mpi_table(void *mpi_comm, struct tandem_table *table);

/**
 * Collective: opens the worker and exchanges addresses. You own `*runtime` until `tandem_runtime_close`.
 * If it fails on one rank it fails on all, unless that rank lacks a right `struct_size`, `ranks` or `exchange`.
 * It sets environment variables for UCX and UCC, so other threads must leave the environment alone meanwhile.
 *
 * # Safety
 * The strings in `config` are valid during the call.
 */
enum tandem_status tandem_runtime_open(const struct tandem_config *config, struct tandem_runtime **runtime);

/**
 * Collective: delivers what is on its way, closes the connections and frees `runtime`, even if it fails.
 *
 * # Safety
 * Every request has been waited for, and no other thread uses the runtime. Its datatypes may afterwards only be freed.
 */
enum tandem_status tandem_runtime_close(struct tandem_runtime *runtime);

/**
 * Fills `table` for a collective library. It is local.
 *
 * # Safety
 * `runtime` is open, and the table is used only while it is.
 */
enum tandem_status tandem_runtime_table(const struct tandem_runtime *runtime, struct tandem_table *table);

/**
 * Why this thread's last failed call failed. The text is tandem's, and lasts until the thread's next failure.
 * Any thread may call it.
 */
const char *tandem_last_error(void);

/**
 * Orders the operations on GPU buffers that this thread starts from now on, in any runtime, after the work that
 * `stream` holds at each call. It is a `cudaStream_t` or `CUstream`, and null is the legacy default stream.
 *
 * # Safety
 * The stream is of the buffers' context, and is live whenever this thread starts such an operation.
 */
void tandem_set_stream(void *stream);

/**
 * Makes this thread follow the `stream` setting again.
 */
void tandem_unset_stream(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TANDEM_H */
