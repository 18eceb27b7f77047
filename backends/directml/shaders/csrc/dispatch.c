/* Runs a compute shader in torch-directml's own command list, which no interface of torch-directml exposes.
 *
 * Between devshim_begin and devshim_end, the caller issues carriers: small operators, which exist only to
 * show their buffers to DirectML's BindInputs. Later, on its own thread, torch-directml asks DirectML to record them.
 * The shader is then recorded in place of the last, and the others are dropped. So torch-directml still sees to the
 * order, the barriers and the buffers' lifetimes.
 *
 * The COM objects of a class share one method table, so a change to that of our own objects reaches torch-directml's. */
#define COBJMACROS
#define INITGUID
#include <windows.h>

#include <d3d12.h>
#include <d3dcompiler.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __declspec(dllexport)

/* library.py and launch.py have the same numbers. The output is register u0. */
enum { INTERFACE_VERSION = 2, REGISTERS = 8, CONSTANTS = 16 };

/* From DirectML.h, which MinGW lacks. */
DEFINE_GUID(IID_IDMLDevice, 0x6dbd6437, 0x96fd, 0x423f, 0xa9, 0x8c, 0xae, 0x5e, 0x7c, 0x2a, 0x57, 0x3f);
DEFINE_GUID(IID_IDMLCommandRecorder, 0xe6857a76, 0x2e3e, 0x4fdd, 0xbf, 0xf4, 0x5d, 0x2b, 0xa1, 0x0f, 0xb4, 0x53);
DEFINE_GUID(IID_IDMLBindingTable, 0x29c687dc, 0xde74, 0x4e3b, 0xab, 0x00, 0x11, 0x68, 0xf2, 0xfc, 0x3c, 0xfc);
enum { CREATE_COMMAND_RECORDER = 11, CREATE_BINDING_TABLE = 12, RECORD_DISPATCH = 8, BIND_INPUTS = 8, BIND_OUTPUTS = 9 };
enum { BINDING_TYPE_BUFFER = 1 };
typedef struct { ID3D12Resource *resource; UINT64 offset, size; } buffer_binding;
typedef struct { UINT type; const buffer_binding *buffer; } binding;
typedef HRESULT (*create_device_function)(ID3D12Device *, UINT flags, REFIID, void **);
typedef HRESULT (*create_recorder_method)(IUnknown *, REFIID, void **);
typedef HRESULT (*create_table_method)(IUnknown *, const void *description, REFIID, void **);
typedef void (*bind_method)(IUnknown *table, UINT count, const binding *);
typedef void (*record_method)(IUnknown *recorder, ID3D12GraphicsCommandList *, IUnknown *dispatchable, IUnknown *table);

typedef struct {
    D3D12_SHADER_BYTECODE code;
    /* Made at the first launch, whose buffers tell the device. */
    ID3D12Device *device;
    ID3D12RootSignature *signature;
    ID3D12PipelineState *pipeline;
} shader;

/* What to record in place of the operator that has this binding table. With no shader, nothing. */
typedef struct job {
    struct job *next;
    IUnknown *table;
    shader *shader;
    D3D12_GPU_VIRTUAL_ADDRESS addresses[REGISTERS];
    UINT constants[CONSTANTS], groups[2];
} job;

/* The launch that this thread is in. */
static _Thread_local struct {
    job job;
    /* For each input of each carrier that is still to come, its register. */
    const BYTE *registers;
    UINT remaining, operands;
    IUnknown *carrier;
    HRESULT result;
} launch;

static SRWLOCK lock = SRWLOCK_INIT;
static job *first_job, **end_of_jobs = &first_job;
static bind_method directml_bind_inputs, directml_bind_outputs;
static record_method directml_record_dispatch;

static HRESULT create_signature(ID3D12Device *device, ID3D12RootSignature **signature) {
    D3D12_ROOT_PARAMETER parameters[REGISTERS + 1] = {0};
    for (UINT index = 0; index < REGISTERS; index++) {
        parameters[index].ParameterType = D3D12_ROOT_PARAMETER_TYPE_UAV;
        parameters[index].Descriptor.ShaderRegister = index;
    }
    parameters[REGISTERS].ParameterType = D3D12_ROOT_PARAMETER_TYPE_32BIT_CONSTANTS;
    parameters[REGISTERS].Constants.Num32BitValues = CONSTANTS;
    D3D12_ROOT_SIGNATURE_DESC description = {.NumParameters = REGISTERS + 1, .pParameters = parameters};
    ID3DBlob *blob;
    HRESULT result = D3D12SerializeRootSignature(&description, D3D_ROOT_SIGNATURE_VERSION_1, &blob, NULL);
    if (FAILED(result)) return result;
    result = ID3D12Device_CreateRootSignature(device, 0, ID3D10Blob_GetBufferPointer(blob), ID3D10Blob_GetBufferSize(blob),
                                              &IID_ID3D12RootSignature, (void **)signature);
    ID3D10Blob_Release(blob);
    return result;
}

static HRESULT create_pipeline(shader *self, ID3D12Device *device) {
    HRESULT result = create_signature(device, &self->signature);
    if (FAILED(result)) return result;
    D3D12_COMPUTE_PIPELINE_STATE_DESC description = {.pRootSignature = self->signature, .CS = self->code};
    result = ID3D12Device_CreateComputePipelineState(device, &description, &IID_ID3D12PipelineState, (void **)&self->pipeline);
    if (FAILED(result)) ID3D12RootSignature_Release(self->signature);
    else self->device = device;
    return result;
}

static HRESULT prepare(shader *self, ID3D12Resource *output) {
    ID3D12Device *device;
    HRESULT result = ID3D12Resource_GetDevice(output, &IID_ID3D12Device, (void **)&device);
    if (FAILED(result)) return result;
    AcquireSRWLockExclusive(&lock);
    result = !self->device ? create_pipeline(self, device) : self->device == device ? S_OK : E_INVALIDARG;
    ReleaseSRWLockExclusive(&lock);
    ID3D12Device_Release(device);
    return result;
}

static HRESULT enqueue(IUnknown *table, job contents) {
    job *added = malloc(sizeof *added);
    if (!added) return E_OUTOFMEMORY;
    *added = contents;
    /* While the job waits, no other table may get this address. */
    added->table = table;
    IUnknown_AddRef(table);
    AcquireSRWLockExclusive(&lock);
    *end_of_jobs = added;
    end_of_jobs = &added->next;
    ReleaseSRWLockExclusive(&lock);
    return S_OK;
}

static job *dequeue(IUnknown *table) {
    AcquireSRWLockExclusive(&lock);
    job **link = &first_job;
    while (*link && (*link)->table != table) link = &(*link)->next;
    job *found = *link;
    if (found && !(*link = found->next)) end_of_jobs = link;
    ReleaseSRWLockExclusive(&lock);
    return found;
}

static BOOL are_buffers(UINT count, const binding *bindings, UINT expected) {
    for (UINT index = 0; index < count; index++)
        if (bindings[index].type != BINDING_TYPE_BUFFER || !bindings[index].buffer->resource) return FALSE;
    return count == expected;
}

static D3D12_GPU_VIRTUAL_ADDRESS address_of(const binding *bound) {
    return ID3D12Resource_GetGPUVirtualAddress(bound->buffer->resource) + bound->buffer->offset;
}

static void bind_inputs(IUnknown *table, UINT count, const binding *bindings) {
    directml_bind_inputs(table, count, bindings);
    /* An operator that is new is first initialized, with bindings of another kind. */
    if (!launch.job.shader || !are_buffers(count, bindings, launch.operands)) return;
    if (launch.remaining < count) {
        launch.result = E_UNEXPECTED;
        return;
    }
    for (UINT index = 0; index < count; index++) launch.job.addresses[*launch.registers++] = address_of(&bindings[index]);
    launch.remaining -= count;
    launch.carrier = table;
}

static void bind_outputs(IUnknown *table, UINT count, const binding *bindings) {
    directml_bind_outputs(table, count, bindings);
    if (launch.carrier != table || launch.result != E_PENDING || !are_buffers(count, bindings, 1)) return;
    launch.carrier = NULL;
    if (launch.remaining) {
        if (FAILED(enqueue(table, (job){0}))) launch.result = E_OUTOFMEMORY;
        return;
    }
    /* Every register needs a valid address, even one that the shader never reads. */
    for (UINT index = 0; index < REGISTERS; index++)
        if (!launch.job.addresses[index]) launch.job.addresses[index] = address_of(bindings);
    launch.result = prepare(launch.job.shader, bindings->buffer->resource);
    if (SUCCEEDED(launch.result)) launch.result = enqueue(table, launch.job);
}

static void record_dispatch(IUnknown *recorder, ID3D12GraphicsCommandList *list, IUnknown *dispatchable, IUnknown *table) {
    job *found = dequeue(table);
    if (!found) {
        directml_record_dispatch(recorder, list, dispatchable, table);
        return;
    }
    if (found->shader) {
        ID3D12GraphicsCommandList_SetComputeRootSignature(list, found->shader->signature);
        ID3D12GraphicsCommandList_SetPipelineState(list, found->shader->pipeline);
        for (UINT index = 0; index < REGISTERS; index++)
            ID3D12GraphicsCommandList_SetComputeRootUnorderedAccessView(list, index, found->addresses[index]);
        ID3D12GraphicsCommandList_SetComputeRoot32BitConstants(list, REGISTERS, CONSTANTS, found->constants, 0);
        ID3D12GraphicsCommandList_Dispatch(list, found->groups[0], found->groups[1], 1);
    }
    IUnknown_Release(table);
    free(found);
}

static void **method(IUnknown *object, int position) { return (void **)object->lpVtbl + position; }

/* Other threads may be calling the method, so `original` is set first. */
static HRESULT wrap(void **slot, void *wrapper, void **original) {
    DWORD protection;
    if (!VirtualProtect(slot, sizeof *slot, PAGE_READWRITE, &protection)) return HRESULT_FROM_WIN32(GetLastError());
    *original = *slot;
    InterlockedExchangePointer(slot, wrapper);
    VirtualProtect(slot, sizeof *slot, protection, &protection);
    return S_OK;
}

EXPORT int devshim_interface_version(void) { return INTERFACE_VERSION; }

/* Takes DMLCreateDevice from the DirectML that torch-directml has loaded. A second call does nothing. */
EXPORT HRESULT devshim_install(create_device_function create_device) {
    IUnknown *device = NULL, *directml = NULL, *recorder = NULL, *table = NULL;
    if (directml_bind_inputs) return S_OK;
    HRESULT result = D3D12CreateDevice(NULL, D3D_FEATURE_LEVEL_11_0, &IID_ID3D12Device, (void **)&device);
    if (SUCCEEDED(result)) result = create_device((ID3D12Device *)device, 0, &IID_IDMLDevice, (void **)&directml);
    if (SUCCEEDED(result)) {
        create_recorder_method create = *method(directml, CREATE_COMMAND_RECORDER);
        result = create(directml, &IID_IDMLCommandRecorder, (void **)&recorder);
    }
    if (SUCCEEDED(result)) {
        create_table_method create = *method(directml, CREATE_BINDING_TABLE);
        result = create(directml, NULL, &IID_IDMLBindingTable, (void **)&table);
    }
    if (SUCCEEDED(result)) result = wrap(method(recorder, RECORD_DISPATCH), record_dispatch, (void **)&directml_record_dispatch);
    if (SUCCEEDED(result)) result = wrap(method(table, BIND_OUTPUTS), bind_outputs, (void **)&directml_bind_outputs);
    if (SUCCEEDED(result)) result = wrap(method(table, BIND_INPUTS), bind_inputs, (void **)&directml_bind_inputs);
    IUnknown *made[] = {table, recorder, directml, device};
    for (size_t index = 0; index < ARRAYSIZE(made); index++)
        if (made[index]) IUnknown_Release(made[index]);
    return result;
}

/* Passes the bytecode to `receive`, or the compiler's messages if it fails. */
EXPORT HRESULT devshim_compile(const char *source, void (*receive)(const void *, size_t)) {
    ID3DBlob *code = NULL, *messages = NULL;
    UINT flags = D3DCOMPILE_IEEE_STRICTNESS;
    HRESULT result = D3DCompile(source, strlen(source), "shader", NULL, NULL, "main", "cs_5_0", flags, 0, &code, &messages);
    ID3DBlob *answer = SUCCEEDED(result) ? code : messages;
    if (answer) receive(ID3D10Blob_GetBufferPointer(answer), ID3D10Blob_GetBufferSize(answer));
    if (code) ID3D10Blob_Release(code);
    if (messages) ID3D10Blob_Release(messages);
    return result;
}

/* It lives as long as the process, since a queue may refer to it at any time. */
EXPORT shader *devshim_create_shader(const void *code, size_t size) {
    shader *made = calloc(1, sizeof *made + size);
    if (made) made->code = (D3D12_SHADER_BYTECODE){memcpy(made + 1, code, size), size};
    return made;
}

/* Each carrier has `operands` inputs. `registers` must stay valid until devshim_end. */
EXPORT void devshim_begin(shader *self, const BYTE *registers, UINT count, UINT operands, const UINT *constants,
                          UINT x, UINT y) {
    launch.job = (job){.shader = self, .groups = {x, y}};
    memcpy(launch.job.constants, constants, sizeof launch.job.constants);
    launch.registers = registers;
    launch.remaining = count;
    launch.operands = operands;
    launch.carrier = NULL;
    launch.result = E_PENDING;
}

/* It succeeds only if DirectML saw exactly the carriers that were announced. */
EXPORT HRESULT devshim_end(void) {
    launch.job.shader = NULL;
    launch.carrier = NULL;
    return launch.result;
}
