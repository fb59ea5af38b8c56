// Stands in for NVIDIA's management library, without which torch's expandable segments crash.
#define SUCCESS 0
#define NOT_SUPPORTED 3

int nvmlInit() { return SUCCESS; }
int nvmlInit_v2() { return SUCCESS; }
int nvmlSystemGetCudaDriverVersion_v2() { return SUCCESS; }
int nvmlDeviceGetHandleByPciBusId_v2() { return SUCCESS; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return SUCCESS; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return SUCCESS; }
int nvmlDeviceGetComputeRunningProcesses() { return NOT_SUPPORTED; }

int nvmlDeviceGetCount_v2(int *count) {
    *count = 1;
    return SUCCESS;
}
