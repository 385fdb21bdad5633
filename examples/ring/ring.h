/* A collective library that uses only a tandem_table: it includes no MPI header and does not link tandem. */
#ifndef RING_H
#define RING_H

#include <tandem.h>

struct ring {
    tandem_table table;
    tandem_tags tags;
};

/* Both are collective, and return NULL or an error message. */
const char *ring_open(struct ring *ring, const tandem_table *table);

/* `blocks` has `count` elements per rank. On entry, this rank's block contains its data. */
const char *ring_allgather(const struct ring *ring, void *blocks, size_t count, void *datatype);

#endif
