"""Names the CUDA calls that frameworks make, by CUPTI's callback id, which is all that nvprof keeps of a call."""

_RUNTIME = {
    1: "DriverGetVersion", 2: "RuntimeGetVersion", 3: "GetDeviceCount", 4: "GetDeviceProperties", 8: "ConfigureCall",
    9: "SetupArgument", 10: "GetLastError", 11: "PeekAtLastError", 12: "GetErrorString", 13: "Launch",
    14: "FuncSetCacheConfig", 15: "FuncGetAttributes", 16: "SetDevice", 17: "GetDevice", 19: "SetDeviceFlags",
    20: "Malloc", 21: "MallocPitch", 22: "Free", 25: "MallocHost", 26: "FreeHost", 27: "HostAlloc",
    28: "HostGetDevicePointer", 30: "MemGetInfo", 31: "Memcpy", 32: "Memcpy2D", 39: "MemcpyToSymbol",
    40: "MemcpyFromSymbol", 41: "MemcpyAsync", 44: "Memcpy2DAsync", 47: "MemcpyToSymbolAsync",
    48: "MemcpyFromSymbolAsync", 49: "Memset", 50: "Memset2D", 51: "MemsetAsync", 52: "Memset2DAsync",
    53: "GetSymbolAddress", 55: "BindTexture", 58: "UnbindTexture", 126: "ThreadSynchronize", 129: "StreamCreate",
    130: "StreamDestroy", 131: "StreamSynchronize", 132: "StreamQuery", 133: "EventCreate", 134: "EventCreateWithFlags",
    135: "EventRecord", 136: "EventDestroy", 137: "EventSynchronize", 138: "EventQuery", 139: "EventElapsedTime",
    144: "Memcpy3D", 145: "Memcpy3DAsync", 147: "StreamWaitEvent", 151: "PointerGetAttributes", 152: "HostRegister",
    153: "HostUnregister", 154: "DeviceCanAccessPeer", 155: "DeviceEnablePeerAccess", 156: "DeviceDisablePeerAccess",
    160: "MemcpyPeer", 161: "MemcpyPeerAsync", 164: "DeviceReset", 165: "DeviceSynchronize", 166: "DeviceGetLimit",
    167: "DeviceSetLimit", 171: "ProfilerStart", 172: "ProfilerStop", 174: "DeviceGetPCIBusId",
    176: "IpcGetEventHandle", 177: "IpcOpenEventHandle", 178: "IpcGetMemHandle", 179: "IpcOpenMemHandle",
    180: "IpcCloseMemHandle", 197: "StreamAddCallback", 198: "StreamCreateWithFlags", 200: "DeviceGetAttribute",
    201: "StreamDestroy", 202: "StreamCreateWithPriority", 203: "StreamGetPriority", 204: "StreamGetFlags",
    205: "DeviceGetStreamPriorityRange", 206: "MallocManaged", 207: "OccupancyMaxActiveBlocksPerMultiprocessor",
    210: "OccupancyMaxActiveBlocksPerMultiprocessor", 211: "LaunchKernel", 213: "Launch_ptsz", 214: "LaunchKernel_ptsz",
    215: "Memcpy_ptds", 225: "MemcpyAsync_ptsz", 233: "Memset_ptds", 235: "MemsetAsync_ptsz",
    239: "StreamSynchronize_ptsz", 240: "StreamQuery_ptsz", 242: "EventRecord_ptsz", 247: "StreamWaitEvent_ptsz",
    251: "OccupancyMaxActiveBlocksPerMultiprocessorWithFlags", 252: "MemPrefetchAsync", 254: "MemAdvise",
    269: "LaunchCooperativeKernel", 270: "LaunchCooperativeKernel_ptsz", 272: "LaunchCooperativeKernelMultiDevice",
    273: "FuncSetAttribute", 284: "LaunchHostFunc", 310: "GraphInstantiate", 311: "GraphLaunch",
    312: "GraphLaunch_ptsz", 315: "StreamBeginCapture", 316: "StreamBeginCapture_ptsz", 317: "StreamIsCapturing",
    318: "StreamIsCapturing_ptsz", 319: "StreamEndCapture", 320: "StreamEndCapture_ptsz", 324: "StreamGetCaptureInfo",
    327: "ThreadExchangeStreamCaptureMode", 336: "GetFuncBySymbol", 370: "EventRecordWithFlags", 373: "MallocAsync",
    375: "FreeAsync", 406: "GetDriverEntryPoint", 409: "StreamGetCaptureInfo_v2", 430: "LaunchKernelExC",
    431: "LaunchKernelExC_ptsz", 440: "GetDeviceProperties",
}  # fmt: skip
_DRIVER = {
    1: "Init", 2: "DriverGetVersion", 3: "DeviceGet", 4: "DeviceGetCount", 5: "DeviceGetName",
    6: "DeviceComputeCapability", 8: "DeviceGetProperties", 9: "DeviceGetAttribute", 17: "CtxSynchronize",
    18: "ModuleLoad", 19: "ModuleLoadData", 20: "ModuleLoadDataEx", 21: "ModuleLoadFatBinary", 22: "ModuleUnload",
    23: "ModuleGetFunction", 118: "EventCreate", 119: "EventRecord", 120: "EventQuery", 121: "EventSynchronize",
    123: "EventElapsedTime", 124: "StreamCreate", 125: "StreamQuery", 126: "StreamSynchronize", 216: "MemsetD8Async",
    220: "MemsetD32Async", 243: "MemAlloc_v2", 245: "MemFree_v2", 249: "MemsetD8_v2", 251: "MemsetD32_v2",
    259: "DeviceTotalMem_v2", 276: "MemcpyHtoD_v2", 277: "MemcpyHtoDAsync_v2", 278: "MemcpyDtoH_v2",
    279: "MemcpyDtoHAsync_v2", 280: "MemcpyDtoD_v2", 281: "MemcpyDtoDAsync_v2", 295: "StreamWaitEvent",
    303: "CtxSetCurrent", 304: "CtxGetCurrent", 305: "Memcpy", 306: "MemcpyAsync", 307: "LaunchKernel",
    319: "MemcpyPeerAsync", 325: "EventDestroy_v2", 386: "DevicePrimaryCtxRetain", 387: "DevicePrimaryCtxRelease",
    392: "DevicePrimaryCtxGetState", 440: "StreamSynchronize_ptsz", 442: "LaunchKernel_ptsz",
    477: "LaunchCooperativeKernel", 514: "GraphLaunch", 515: "GraphLaunch_ptsz", 652: "LaunchKernelEx",
    653: "LaunchKernelEx_ptsz",
}  # fmt: skip


def runtime_call(callback_id: int) -> str:
    return f"cuda{_RUNTIME[callback_id]}" if callback_id in _RUNTIME else f"CUDA runtime call {callback_id}"


def driver_call(callback_id: int) -> str:
    return f"cu{_DRIVER[callback_id]}" if callback_id in _DRIVER else f"CUDA driver call {callback_id}"
