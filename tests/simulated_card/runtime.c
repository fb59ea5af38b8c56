// Stands in for the CUDA runtime and driver, through LD_PRELOAD. Device memory is host memory, and kernels do nothing.
// build.py adds a function that only reports success for everything else that torch calls.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define MULTIPROCESSORS 128
#define SHARED_MEMORY 101376
#define MOST_BLOCKS 65536

// Settings. build.py's Card sets all of them.

static size_t setting(const char *name) {
    const char *value = getenv(name);
    return value ? atol(value) : 0;
}

static size_t card_size(void) { return setting("SIMULATED_CARD_MIB") * MIB; }

// An operator may read a size from a kernel that never ran. That must not take all of the machine's memory.
static void *watch_memory(void *limit) {
    for (;; usleep(50000)) {
        size_t total, resident, from_files;
        FILE *file = fopen("/proc/self/statm", "r");
        if (!file) continue;
        int found = fscanf(file, "%zu %zu %zu", &total, &resident, &from_files);
        fclose(file);
        if (found == 3 && (resident - from_files) * getpagesize() > (size_t)limit) {
            fputs("The simulated card ended this process, which took too much memory.\n", stderr);
            _exit(98);
        }
    }
}

__attribute__((constructor)) static void start_watching(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, watch_memory, (void *)(setting("SIMULATED_CARD_PROCESS_MIB") * MIB));
}

// Memory. Pages that nothing writes to take no room, so the card may be larger than the machine's RAM.

typedef struct {
    char *start;
    size_t size;
    enum cudaMemoryType type;
} Block;

static Block blocks[MOST_BLOCKS];
static size_t block_count, used[cudaMemoryTypeDevice + 1];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void *map(size_t size) {
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static cudaError_t allocate(void **pointer, size_t size, enum cudaMemoryType type, size_t limit) {
    pthread_mutex_lock(&lock);
    int fits = used[type] + size <= limit && block_count < MOST_BLOCKS;
    if (fits) {
        *pointer = map(size);
        blocks[block_count++] = (Block){*pointer, size, type};
        used[type] += size;
    }
    pthread_mutex_unlock(&lock);
    return fits ? cudaSuccess : cudaErrorMemoryAllocation;
}

static Block *block_at(const char *pointer) {
    for (Block *block = blocks; block < blocks + block_count; block++)
        if (block->start <= pointer && pointer < block->start + block->size) return block;
    return NULL;
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
    return allocate(pointer, size, cudaMemoryTypeDevice, card_size());
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    return allocate(pointer, size, cudaMemoryTypeHost, setting("SIMULATED_CARD_PINNED_MIB") * MIB);
}

cudaError_t cudaFree(void *pointer) {
    pthread_mutex_lock(&lock);
    Block *block = block_at(pointer);
    if (block) {
        munmap(block->start, block->size);
        used[block->type] -= block->size;
        *block = blocks[--block_count];
    }
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) { return cudaFree(pointer); }

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *total = card_size();
    *free = *total - used[cudaMemoryTypeDevice];
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    pthread_mutex_lock(&lock);
    Block *block = block_at(pointer);
    *attributes = (struct cudaPointerAttributes){.type = block ? block->type : cudaMemoryTypeUnregistered};
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    if (size < MIB || setting("SIMULATED_CARD_VALUES")) memmove(to, from, size);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return cudaMemcpy(to, from, size, kind);
}

// Expandable segments reserve addresses, and take memory piece by piece. A piece's handle is its size.

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags flags) {
    *size = 2 * MIB;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t size, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
    *pointer = (CUdeviceptr)map(size);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t size) { return munmap((void *)pointer, size); }

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    if (used[cudaMemoryTypeDevice] + size > card_size()) return CUDA_ERROR_OUT_OF_MEMORY;
    used[cudaMemoryTypeDevice] += size;
    *handle = size;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    used[cudaMemoryTypeDevice] -= handle;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr pointer, size_t size) { return madvise((void *)pointer, size, MADV_DONTNEED); }

// What the card says of itself. The figures are an RTX 4090's.

#define ANSWER(place, value) \
    { *(place) = (value); return 0; }

cudaError_t cudaGetDeviceCount(int *count) ANSWER(count, 1)
cudaError_t cudaGetDevice(int *index) ANSWER(index, 0)
cudaError_t cudaDriverGetVersion(int *version) ANSWER(version, CUDART_VERSION)
cudaError_t cudaRuntimeGetVersion(int *version) ANSWER(version, CUDART_VERSION)
CUresult cuDeviceGet(CUdevice *device, int index) ANSWER(device, index)
CUresult cuCtxGetCurrent(CUcontext *context) ANSWER(context, (CUcontext)blocks)
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) ANSWER(active, 1)
CUresult cuGetErrorString(CUresult error, const char **text) ANSWER(text, "the simulated card lacks this")

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "Simulated card",
        .totalGlobalMem = card_size(),
        .major = 8,
        .minor = 9,
        .multiProcessorCount = MULTIPROCESSORS,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 1536,
        .maxBlocksPerMultiProcessor = 24,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535},
        .sharedMemPerBlock = 49152,
        .sharedMemPerBlockOptin = SHARED_MEMORY,
        .sharedMemPerMultiprocessor = 102400,
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .l2CacheSize = 72 * MIB,
    };
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    switch (attribute) {
        case cudaDevAttrMultiProcessorCount: ANSWER(value, MULTIPROCESSORS)
        case cudaDevAttrMaxGridDimX: ANSWER(value, 2147483647)
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: ANSWER(value, SHARED_MEMORY)
        default: ANSWER(value, 1024)
    }
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: ANSWER(value, SHARED_MEMORY)
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: ANSWER(value, 65536)
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: ANSWER(value, MULTIPROCESSORS)
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: ANSWER(value, 32)
        case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
        case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: ANSWER(value, 2500000)
        case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: ANSWER(value, 384)
        default: ANSWER(value, 0)
    }
}

// What torch and Triton ask before they launch a kernel.

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 86, .binaryVersion = 86};
    return cudaSuccess;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction kernel) {
    switch (attribute) {
        case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: ANSWER(value, 1024)
        case CU_FUNC_ATTRIBUTE_NUM_REGS: ANSWER(value, 32)
        default: ANSWER(value, 0)
    }
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *kernel, int threads,
                                                                   size_t shared, unsigned flags) ANSWER(count, 2)

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer)
    ANSWER((CUdeviceptr *)value, pointer)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *result, int *found) {
    memset(result, 0, 96);  // one cublasLtMatmulHeuristicResult_t
    ANSWER(found, 1)
}

static CUresult not_supported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
    void *found = dlsym(RTLD_DEFAULT, name);
    if (result) *result = cudaDriverEntryPointSuccess;
    ANSWER(function, found ? found : (void *)not_supported)
}

// Streams and events. All work is done at once, so they only have to differ from each other.

static void *new_handle(void) {
    static size_t last;
    return (void *)__atomic_add_fetch(&last, 64, __ATOMIC_RELAXED);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) ANSWER(stream, new_handle())
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) ANSWER(event, new_handle())
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) ANSWER(milliseconds, 50)

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
    *lowest = 0;
    ANSWER(highest, -5)
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
    ANSWER(status, cudaStreamCaptureStatusNone)

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) ANSWER(status, cudaStreamCaptureStatusNone)
