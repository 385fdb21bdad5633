/* A mock of Open MPI's rocm accelerator component. The program declares which addresses are its memory. */
#include <stdint.h>

static int check_address(const void *address, int *device, uint64_t *flags) {
    extern const void *rocm_device_buffer, *rocm_unified_buffer;
    *device = 0, *flags = address == rocm_unified_buffer;
    return address == rocm_device_buffer || address == rocm_unified_buffer;
}

static int return_success(void) { return 0; }

static void *initialize(void) {
    static void *module[32] = {check_address};
    for (int i = 1; i < 32; i++) module[i] = return_success;
    return module;
}

struct {
    int mca_version[3];
    char project[16];
    int project_version[3];
    char framework[32];
    int framework_version[3];
    char name[64];
    int version[3];
    void *hooks[4];
    int flags_and_reserved[8], metadata[9];
    void *initialize, *finalize;
} mca_accelerator_rocm_component = {{2, 1, 0},
                                    "opal",
                                    {5, 0, 0},
                                    "accelerator",
                                    {1, 0, 0},
                                    "rocm",
                                    .initialize = initialize,
                                    .finalize = return_success};
