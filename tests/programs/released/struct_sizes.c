/* Passes every struct of a released header to the library. Each ends at an inaccessible page, so an access to a field
 * that was appended later is a segmentation fault. Uses only what the oldest header declares. */
#include <sys/mman.h>
#include <unistd.h>

#include "../api.h"

#define ALLOCATE_STRUCT(type) ((type *)allocate_struct(sizeof(type)))

static void *allocate_struct(size_t struct_size) {
    size_t page_size = sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED && mprotect(pages + page_size, page_size, PROT_NONE) == 0);
    return memcpy(pages + page_size - struct_size, &struct_size, sizeof struct_size);
}

static int copy_block(void *user, const void *send, void *receive, size_t bytes) {
    ++*(int *)user;
    memcpy(receive, send, bytes);
    return 0;
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    int exchange_count = 0;
    tandem_runtime *runtime;
    tandem_config *config = ALLOCATE_STRUCT(tandem_config);
    config->ranks = 1;
    config->exchange = copy_block;
    config->user = &exchange_count;
    config->library_folder = argv[1];
    config->settings = (const char *[]){"stats=invalid"};
    config->setting_count = 1;
    CHECK_ERROR(tandem_runtime_open(config, &runtime), ARGUMENT, "stats");
    config->setting_count = 0;
    CHECK_OK(tandem_runtime_open(config, &runtime));
    CHECK(exchange_count > 0);

    tandem_table *table = ALLOCATE_STRUCT(tandem_table);
    CHECK_OK(tandem_runtime_table(runtime, table));
    CHECK(table->struct_size == sizeof *table && table->ranks == 1 && table->unset_stream);
    table->unset_stream();

    tandem_tags *tags = ALLOCATE_STRUCT(tandem_tags);
    CHECK_OK(table->reserve_tags(table->group, tags));
    CHECK(tags->struct_size == sizeof *tags && tags->base >> 63 && tags->mask == UINT64_MAX << 40);

    tandem_datatype *datatype;
    tandem_conversion *conversion = ALLOCATE_STRUCT(tandem_conversion);
    CHECK_OK(tandem_type_bytes(runtime, 3, &datatype));
    CHECK_OK(table->convert(table->group, datatype, conversion));
    CHECK(conversion->struct_size == sizeof *conversion && conversion->size == 3 && conversion->extent == 3);
    CHECK(conversion->true_lower_bound == 0 && conversion->true_upper_bound == 3 && conversion->contiguous);

    char source[] = "abcdef", destination[] = "......";
    tandem_range *range = ALLOCATE_STRUCT(tandem_range);
    *range = (tandem_range){sizeof *range, conversion->layout, source, 2, 1};
    CHECK_OK(table->pack(range, destination, 4));
    CHECK(!strcmp(destination, "bcde.."));

    tandem_envelope *envelope = ALLOCATE_STRUCT(tandem_envelope);
    CHECK_OK(tandem_send(runtime, source, 1, datatype, 0, 5));
    CHECK_OK(tandem_receive(runtime, destination, 2, datatype, TANDEM_ANY_SOURCE, TANDEM_ANY_TAG, envelope));
    CHECK(envelope->struct_size == sizeof *envelope && envelope->source == 0 && envelope->tag == 5);
    CHECK(envelope->bytes == 3 && !strcmp(destination, "abce.."));

    CHECK_OK(tandem_type_free(datatype));
    CHECK_OK(tandem_runtime_close(runtime));
    puts("passed");
    return 0;
}
