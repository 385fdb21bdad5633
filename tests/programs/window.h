/* Windows of each flavor behind one interface. */
#pragma once
#include "layout.h"

typedef enum { CREATED, ALLOCATED, DYNAMIC, SHARED, FLAVOR_COUNT } Flavor;

typedef struct {
    MPI_Win handle;
    Flavor flavor;
    unsigned char *memory;
    MPI_Aint *bases; /* the displacement of each rank's first byte */
} Window;

static inline bool is_on_one_node(void) {
    MPI_Comm node;
    int node_size;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &node_size), MPI_Comm_free(&node);
    return node_size == size;
}
#define FOR_FLAVORS(flavor)                                                                                            \
    for (Flavor flavor = 0, end_ = is_on_one_node() ? FLAVOR_COUNT : SHARED; flavor < end_; flavor++)

/* Creates a zeroed window with a displacement unit of 1. */
static inline Window create_window(Flavor flavor, long bytes) {
    Window window = {.flavor = flavor, .bases = allocate_zeroed(size * sizeof(MPI_Aint))};
    MPI_Aint base = 0;
    if (flavor == ALLOCATED) MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, WORLD, &window.memory, &window.handle);
    else if (flavor == SHARED) MPI_Win_allocate_shared(bytes, 1, MPI_INFO_NULL, WORLD, &window.memory, &window.handle);
    else if (flavor == CREATED)
        MPI_Win_create(window.memory = allocate_zeroed(bytes), bytes, 1, MPI_INFO_NULL, WORLD, &window.handle);
    else {
        MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window.handle);
        MPI_Win_attach(window.handle, window.memory = allocate_zeroed(bytes), bytes);
        MPI_Get_address(window.memory, &base);
    }
    memset(window.memory, 0, bytes);
    MPI_Allgather(&base, 1, MPI_AINT, window.bases, 1, MPI_AINT, WORLD);
    return window;
}

static inline void free_window(Window *window) {
    MPI_Win_free(&window->handle), free(window->bases);
    if (window->flavor == CREATED || window->flavor == DYNAMIC) free(window->memory);
}
