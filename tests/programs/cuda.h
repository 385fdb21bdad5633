/* The part of the CUDA driver's interface that the GPU tests use, so that they build without CUDA. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef struct context *CUcontext;
typedef struct stream *CUstream;

#define STREAM_LEGACY ((CUstream)1)
#define STREAM_PER_THREAD ((CUstream)2)
enum { STREAM_NON_BLOCKING = 1, HOST_PORTABLE_AND_MAPPED = 3, ATTACH_GLOBAL = 1, WAIT_UNTIL_AT_LEAST = 0 };

int cuInit(unsigned flags);
int cuDeviceGetCount(int *count);
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active);
int cuDevicePrimaryCtxRetain(CUcontext *context, int device);
int cuDevicePrimaryCtxReset_v2(int device);
int cuCtxGetCurrent(CUcontext *context);
int cuCtxSetCurrent(CUcontext context);
int cuCtxGetDevice(int *device);
int cuMemAlloc_v2(void **memory, size_t bytes);
int cuMemFree_v2(void *memory);
int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes);
int cuMemAllocManaged(void **memory, size_t bytes, unsigned flags);
int cuMemAllocAsync(void **memory, size_t bytes, CUstream stream);
int cuMemHostAlloc(void **memory, size_t bytes, unsigned flags);
int cuMemcpy(void *to, const void *from, size_t bytes);
int cuMemcpyAsync(void *to, const void *from, size_t bytes, CUstream stream);
int cuStreamCreate(CUstream *stream, unsigned flags);
int cuStreamBeginCapture_v2(CUstream stream, int mode);
int cuStreamEndCapture(CUstream stream, void **graph);
int cuStreamSynchronize(CUstream stream);
int cuStreamWaitValue32_v2(CUstream stream, volatile uint32_t *address, uint32_t value, unsigned flags);
