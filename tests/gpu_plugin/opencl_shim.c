/* Makes Intel's OpenCL runtime for CPUs pass for a GPU with OpenVINO's GPU plugin, in the process that preloads it.
 *
 * It needs no OpenCL headers: handles are pointers, and the constants are those of the specification. */

#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum {
    DEVICE_TYPE_CPU = 2,
    DEVICE_TYPE_GPU = 4,
    DEVICE_TYPE = 0x1000,
    DEVICE_VENDOR_ID = 0x1001,
    DEVICE_MAX_MEM_ALLOC_SIZE = 0x1010,
    INVALID_WORK_GROUP_SIZE = -54,
};

#define REAL(function) ((__typeof__(&function))dlsym(dlopen("libOpenCL.so.1", RTLD_LAZY), #function))

int32_t clGetDeviceIDs(void *platform, uint64_t type, uint32_t room, void **devices, uint32_t *count) {
    return REAL(clGetDeviceIDs)(platform, type == DEVICE_TYPE_GPU ? DEVICE_TYPE_CPU : type, room, devices, count);
}

int32_t clGetDeviceInfo(void *device, uint32_t name, size_t room, void *value, size_t *size) {
    int32_t error = REAL(clGetDeviceInfo)(device, name, room, value, size);
    if (error || !value) return error;
    if (name == DEVICE_TYPE) *(uint64_t *)value = DEVICE_TYPE_GPU;
    /* Of Intel's own devices, the plugin asks for machine code that only a GPU's compiler gives. */
    if (name == DEVICE_VENDOR_ID) *(uint32_t *)value = 0;
    /* Small, so that a tiny model can pass it. */
    if (name == DEVICE_MAX_MEM_ALLOC_SIZE) *(uint64_t *)value = 16 << 20;
    return 0;
}

/* For large allocations the plugin passes a property that only a GPU knows. The true limit is far above ours. */
static void *(*allocate_on_host)(void *, void *, size_t, uint32_t, int32_t *);
static void *(*allocate_on_device)(void *, void *, void *, size_t, uint32_t, int32_t *);

static void *plainly_on_host(void *context, void *properties, size_t size, uint32_t alignment, int32_t *error) {
    return allocate_on_host(context, NULL, size, alignment, error);
}

static void *plainly_on_device(void *context, void *device, void *properties, size_t size, uint32_t alignment,
                               int32_t *error) {
    return allocate_on_device(context, device, NULL, size, alignment, error);
}

void *clGetExtensionFunctionAddressForPlatform(void *platform, const char *name) {
    void *function = REAL(clGetExtensionFunctionAddressForPlatform)(platform, name);
    if (!strcmp(name, "clHostMemAllocINTEL")) return allocate_on_host = function, plainly_on_host;
    if (!strcmp(name, "clDeviceMemAllocINTEL")) return allocate_on_device = function, plainly_on_device;
    return function;
}

/* The plugin asks a kernel for its program after releasing that, which this runtime does not allow. */
int32_t clReleaseProgram(void *program) { return 0; }

/* A GPU forms sub-groups across all three dimensions of a work-group, and this runtime along the first only. So each
 * work-group is launched as one line, with its true shape in the global offset, and these give a kernel its place. */
static const char PRELUDE[] =
    "#define shim_local_size(d) get_global_offset(d)\n"
    "static inline size_t shim_local_id(uint d) {\n"
    "    uint stride = (d > 0 ? shim_local_size(0) : 1) * (d > 1 ? shim_local_size(1) : 1);\n"
    "    return (uint)get_local_id(0) / stride % (uint)shim_local_size(d);\n"
    "}\n"
    "#define get_local_id(d) shim_local_id(d)\n"
    "#define get_local_size(d) shim_local_size(d)\n"
    "#define get_enqueued_local_size(d) shim_local_size(d)\n"
    "#define get_global_id(d) (get_group_id(d) * shim_local_size(d) + shim_local_id(d))\n"
    "#define get_global_size(d) (get_num_groups(d) * shim_local_size(d))\n"
    "#define reqd_work_group_size(x, y, z) reqd_work_group_size((x) * (y) * (z), 1, 1)\n"
    /* The plugin squares negative numbers with it, which a GPU allows and the specification does not. */
    "#define native_powr(x, y) native_powr(fabs(x), y)\n";

void *clCreateProgramWithSource(void *context, uint32_t count, const char **texts, const size_t *sizes, int32_t *error) {
    const char *all_texts[count + 1];
    size_t all_sizes[count + 1]; /* 0 stands for a text that ends with a NUL */
    all_texts[0] = PRELUDE;
    memcpy(all_texts + 1, texts, count * sizeof *texts);
    memset(all_sizes, 0, sizeof all_sizes);
    if (sizes) memcpy(all_sizes + 1, sizes, count * sizeof *sizes);
    return REAL(clCreateProgramWithSource)(context, count + 1, all_texts, all_sizes, error);
}

int32_t clEnqueueNDRangeKernel(void *queue, void *kernel, uint32_t dimensions, const size_t *offset,
                               const size_t *global, const size_t *local, uint32_t waits, void **events, void **event) {
    size_t shape[] = {1, 1, 1}, groups[] = {1, 1, 1};
    for (uint32_t d = 0; d < dimensions; d++) {
        if (local) shape[d] = local[d];
        if (!shape[d] || global[d] % shape[d] || (offset && offset[d])) return INVALID_WORK_GROUP_SIZE;
        groups[d] = global[d] / shape[d];
    }
    size_t line[] = {shape[0] * shape[1] * shape[2], 1, 1}, all[] = {groups[0] * line[0], groups[1], groups[2]};
    return REAL(clEnqueueNDRangeKernel)(queue, kernel, 3, shape, all, line, waits, events, event);
}
