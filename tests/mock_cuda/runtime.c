// The parts of the CUDA runtime and driver that PyTorch needs for one GPU, without a GPU.
//
// Device memory is ordinary memory, so the CPU can compute on it. Every stream finishes its work at
// once. Launching a real kernel is an error, so an operator that kernels.py misses cannot pass.

#include <driver_types.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MOST_ALLOCATIONS 65536

static __thread cudaError_t last_error;

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

// Memory. PyTorch's caching allocators ask for few, large blocks.

static struct allocation {
    char *start;  // NULL if the entry is free
    size_t size;
    enum cudaMemoryType type;
} allocations[MOST_ALLOCATIONS];
static int entries;  // how many of them have ever been used
static size_t used_on_device;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static size_t total_on_device(void) {
    const char *mebibytes = getenv("MOCK_GPU_MIB");
    return (size_t)(mebibytes ? atol(mebibytes) : 4096) << 20;
}

static cudaError_t allocate(void **pointer, size_t size, enum cudaMemoryType type) {
    size_t on_device = type == cudaMemoryTypeDevice ? size : 0;
    cudaError_t result = cudaErrorMemoryAllocation;
    pthread_mutex_lock(&lock);
    int entry = 0;
    while (entry < entries && allocations[entry].start) entry++;
    if (entry < MOST_ALLOCATIONS && used_on_device + on_device <= total_on_device()) {
        // Pages take RAM only once they are written, so the mock can be larger than the machine.
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        *pointer = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
        if (*pointer != MAP_FAILED) {
            allocations[entry] = (struct allocation){*pointer, size, type};
            entries += entry == entries;
            used_on_device += on_device;
            result = cudaSuccess;
        }
    }
    pthread_mutex_unlock(&lock);
    return result == cudaSuccess ? result : (last_error = result);
}

// The allocation that holds `pointer`, or NULL. The caller holds the lock.
static struct allocation *find(const char *pointer) {
    for (struct allocation *a = allocations; a < allocations + entries; a++)
        if (a->start && a->start <= pointer && pointer <= a->start + a->size) return a;
    return NULL;
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
    return allocate(pointer, size, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    return allocate(pointer, size, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void *pointer) {
    pthread_mutex_lock(&lock);
    struct allocation *found = find(pointer);
    if (found) {
        munmap(found->start, found->size + 1);
        if (found->type == cudaMemoryTypeDevice) used_on_device -= found->size;
        found->start = NULL;
    }
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) { return cudaFree(pointer); }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    pthread_mutex_lock(&lock);
    struct allocation *found = find(pointer);
    *attributes = (struct cudaPointerAttributes){
        .type = found ? found->type : cudaMemoryTypeUnregistered,
    };
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *total_bytes = total_on_device();
    *free_bytes = *total_bytes - used_on_device;
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size) {
    memmove(to, from, size);
    return cudaSuccess;
}

cudaError_t cudaMemset(void *to, int value, size_t size) {
    memset(to, value, size);
    return cudaSuccess;
}

// The further arguments of these, such as the stream, do not matter here.
cudaError_t cudaMemcpyAsync(void *, const void *, size_t) __attribute__((alias("cudaMemcpy")));
cudaError_t cudaMemsetAsync(void *, int, size_t) __attribute__((alias("cudaMemset")));

// The device. It has an H100's properties, from which PyTorch chooses its kernels.

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "Mock GPU",
        .major = 9,
        .totalGlobalMem = total_on_device(),
        .multiProcessorCount = 132,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .sharedMemPerBlock = 49152,
        .maxGridSize = {2147483647, 65535, 65535},
        .maxThreadsDim = {1024, 1024, 64},
    };
    return cudaSuccess;
}

// Defines a function that writes `value` to its first argument.
#define ANSWERS(name, type, value) \
    cudaError_t name(type *answer) { *answer = (type)(value); return cudaSuccess; }
// Defines a function that has nothing to do.
#define SUCCEEDS(name) cudaError_t name() { return cudaSuccess; }
// Defines a function that only a real GPU can serve.
#define FAILS(name) cudaError_t name() { return last_error = cudaErrorNotSupported; }

ANSWERS(cudaGetDeviceCount, int, 1)
ANSWERS(cudaGetDevice, int, 0)
ANSWERS(cudaDeviceGetAttribute, int, 0)
ANSWERS(cudaDriverGetVersion, int, 13000)
ANSWERS(cudaRuntimeGetVersion, int, 13000)
SUCCEEDS(cudaSetDevice)
SUCCEEDS(cudaDeviceSynchronize)

// Streams and events are only numbers.

static long last_handle = 0x1000;
#define NEW_HANDLE __sync_add_and_fetch(&last_handle, 16)

ANSWERS(cudaStreamCreate, cudaStream_t, NEW_HANDLE)
ANSWERS(cudaStreamCreateWithFlags, cudaStream_t, NEW_HANDLE)
ANSWERS(cudaStreamCreateWithPriority, cudaStream_t, NEW_HANDLE)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

ANSWERS(cudaEventCreate, cudaEvent_t, NEW_HANDLE)
ANSWERS(cudaEventCreateWithFlags, cudaEvent_t, NEW_HANDLE)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventSynchronize)
SUCCEEDS(cudaEventDestroy)

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
    *lowest = 0;
    *highest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, enum cudaStreamCaptureStatus *)
    __attribute__((alias("cudaStreamIsCapturing")));

// Kernels. The steps that lead up to a launch succeed, so that the launch reports the error.

SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
FAILS(__cudaLaunchKernel)
FAILS(cudaLaunchKernel)
FAILS(cudaLaunchKernelExC)

// The driver. PyTorch only asks it whether the device has a context.

ANSWERS(cuCtxGetCurrent, void *, 8)
SUCCEEDS(cuCtxSetCurrent)

// Other libraries start with this, and are told that there is no GPU.
cudaError_t cuInit(void) { return cudaErrorNoDevice; }

cudaError_t cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = 1;
    return cudaSuccess;
}

static cudaError_t unsupported(void) { return cudaErrorNotSupported; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    *function = unsupported;
    if (!strcmp(name, "cuCtxGetCurrent")) *function = cuCtxGetCurrent;
    if (!strcmp(name, "cuDevicePrimaryCtxGetState")) *function = cuDevicePrimaryCtxGetState;
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}
