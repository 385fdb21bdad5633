#include "ring.h"

const char *ring_open(struct ring *ring, const tandem_table *table) {
    ring->table = *table;
    ring->tags.struct_size = sizeof ring->tags;
    return table->reserve_tags(table->group, &ring->tags) ? table->last_error() : NULL;
}

const char *ring_allgather(const struct ring *ring, void *blocks, size_t count, void *datatype) {
    const tandem_table *table = &ring->table;
    tandem_conversion type = {.struct_size = sizeof type};
    if (table->convert(table->group, datatype, &type)) return table->last_error();

    uint32_t last = table->ranks - 1, send_index = table->rank;
    uint32_t previous = table->rank ? table->rank - 1 : last, next = table->rank == last ? 0 : table->rank + 1;
    ptrdiff_t stride = type.extent * (ptrdiff_t)count;
    for (uint32_t step = 0; step < last; step++) {
        uint32_t receive_index = send_index ? send_index - 1 : last;
        char *outgoing = (char *)blocks + send_index * stride, *incoming = (char *)blocks + receive_index * stride;
        uint64_t tag = ring->tags.base | step;
        tandem_transfer *send = NULL, *receive = NULL;
        bool has_failed = table->start_send(table->group, outgoing, count, datatype, next, tag, &send) ||
                          table->start_receive(table->group, incoming, count, datatype, previous, tag, &receive);
        has_failed |= table->finish_transfer(receive) != TANDEM_OK;
        has_failed |= table->finish_transfer(send) != TANDEM_OK;
        if (has_failed) return table->last_error();
        send_index = receive_index;
    }
    return NULL;
}
