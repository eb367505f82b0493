#include <cmath>
#include <cstdlib>

#include "tests/sim/counters.h"
#include "tests/sim/scenarios/scenarios.h"

namespace {

void copy_float(float *dst, const float *src, cudaStream_t stream)
{
    ok(cudaMemcpyAsync(dst, src, sizeof *dst, cudaMemcpyDefault, stream));
}

void read_before_write(bool is_sound)
{
    cudaStream_t writer = new_stream();
    cudaStream_t reader = new_stream();
    float *value = upload({1}, writer);
    ok(cudaMemsetAsync(value, 0, sizeof *value, writer));
    if (is_sound)
        order(writer, reader);
    expect(download(value, 1, reader)[0] == 0);
}

void write_before_read(bool is_sound)
{
    cudaStream_t writer = new_stream();
    cudaStream_t reader = new_stream();
    float *value = upload({1}, writer);
    float *copy = device_floats(1);
    copy_float(copy, value, reader);
    if (is_sound)
        order(reader, writer);
    ok(cudaMemsetAsync(value, 0, sizeof *value, writer));
    order(writer, reader);
    expect(download(copy, 1, reader)[0] == 1);
}

void reliance_on_the_null_stream(bool is_sound)
{
    cudaStream_t stream = nullptr;
    ok(cudaStreamCreateWithFlags(&stream, is_sound ? cudaStreamDefault : cudaStreamNonBlocking));
    float *value = device_floats(1);
    ok(cudaMemsetAsync(value, 0, sizeof *value, nullptr));
    expect(download(value, 1, stream)[0] == 0);
}

void source_reused_early(bool is_sound)
{
    float pageable = 0;
    float *source = is_sound ? &pageable : pinned_floats(1);
    float *value = device_floats(1);
    *source = 1;
    copy_float(value, source, nullptr);
    *source = 2;
    expect(download(value, 1, nullptr)[0] == 1);
}

void download_read_early(bool is_sound)
{
    float *result = pinned_floats(1);
    expect(std::isnan(*result));
    copy_float(result, upload({1}, nullptr), nullptr);
    cudaEvent_t event = record(nullptr);
    for (int n_polls = 0; is_sound && cudaEventQuery(event) == cudaErrorNotReady; n_polls++)
        expect(n_polls < 20);
    expect(*result == 1);
}

void download_started_early(bool is_sound)
{
    float *value = upload({1}, nullptr);
    float *buffer = pinned_floats(2);
    for (int i = 0; i < 8; i++) {
        buffer[0] = 2;
        copy_float(buffer + (is_sound ? 1 : 0), value, nullptr);
        expect(buffer[0] == 2);
        ok(cudaStreamSynchronize(nullptr));
    }
}

void host_access(bool is_sound)
{
    const volatile float *value = upload({1}, nullptr);
    expect((is_sound ? download(const_cast<float *>(value), 1, nullptr)[0] : *value) == 1);
}

void host_access_without_keys(bool is_sound)
{
    setenv("CZ_SIM_PROTECTION_KEYS", "0", 1);
    host_access(is_sound);
}

void overlong_copy(bool is_sound)
{
    download(device_floats(5) + 1, is_sound ? 4 : 5, nullptr);
}

void wrong_direction(bool is_sound)
{
    ok(cudaMemcpyAsync(device_floats(1), pinned_floats(1), sizeof(float),
                       is_sound ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost, nullptr));
}

void narrow_pitch(bool is_sound)
{
    const std::vector<float> rows = {1, 2, 3, 4, 5, 6};
    float *corner = device_floats(4);
    const size_t width = 2 * sizeof(float);
    ok(cudaMemcpy2DAsync(corner, is_sound ? width : width - 1, rows.data(), 3 * sizeof(float),
                         width, 2, cudaMemcpyHostToDevice, nullptr));
    expect(download(corner, 4, nullptr) == std::vector<float>{1, 2, 4, 5});
}

void stream_of_another_gpu(bool is_sound)
{
    cudaStream_t stream = new_stream();
    ok(cudaSetDevice(is_sound ? 0 : 1));
    record(stream);
}

void memory_of_another_gpu(bool is_sound)
{
    float *value = device_floats(1);
    ok(cudaSetDevice(is_sound ? 0 : 1));
    ok(cudaMemsetAsync(value, 0, sizeof *value, nullptr));
}

void lack_of_memory(bool is_sound)
{
    setenv("CZ_SIM_MEMORY", "1000", 1);
    ok(cudaFree(device_floats(200)));
    device_floats(100);
    ok(cudaFreeHost(pinned_floats(300)));
    device_floats(is_sound ? 150 : 151);
    const cz_sim_counters counters = cz_sim_read_counters(0);
    expect(counters.peak_nbytes == 1000 && counters.peak_pinned_nbytes == 1200);
    expect(counters.n_allocations == 4 && counters.n_device_waits == 2);
    cz_sim_reset_counters(0);
    expect(cz_sim_read_counters(0).peak_nbytes == 1000);
    expect(cz_sim_read_counters(0).peak_pinned_nbytes == 0);
}

void refused_pinning(bool is_sound)
{
    setenv("CZ_SIM_REFUSE_PINNING", is_sound ? "0" : "1", 1);
    pinned_floats(1);
}

void registered_source_reused_early(bool is_sound)
{
    static float source;
    ok(cudaHostRegister(&source, sizeof source, cudaHostRegisterDefault));
    expect(std::isnan(source) && cz_sim_read_counters(0).pinned_nbytes == sizeof source);
    float *value = device_floats(1);
    source = 1;
    copy_float(value, &source, nullptr);
    if (is_sound)
        ok(cudaHostUnregister(&source));
    source = 2;
    expect(download(value, 1, nullptr)[0] == 1);
}

void overlong_copy_to_registered(bool is_sound)
{
    static float values[3];
    ok(cudaHostRegister(values, 2 * sizeof(float), cudaHostRegisterDefault));
    ok(cudaMemcpyAsync(values + (is_sound ? 0 : 1), device_floats(2), 2 * sizeof(float),
                       cudaMemcpyDeviceToHost, nullptr));
    copy_float(device_floats(1), values + 2, nullptr);
    const cz_sim_counters counters = cz_sim_read_counters(0);
    expect(counters.downloaded_nbytes == 8 && counters.uploaded_nbytes == 4);
}

void registered_twice(bool is_sound)
{
    static float values[4];
    ok(cudaHostRegister(values + 2, 2 * sizeof(float), cudaHostRegisterDefault));
    ok(cudaHostRegister(values, (is_sound ? 2 : 3) * sizeof(float), cudaHostRegisterDefault));
}

void registered_and_freed(bool is_sound)
{
    static float value;
    ok(cudaHostRegister(&value, sizeof value, cudaHostRegisterDefault));
    ok(is_sound ? cudaHostUnregister(&value) : cudaFreeHost(&value));
    expect(cz_sim_read_counters(0).pinned_nbytes == 0);
}

} // namespace

std::vector<Scenario> runtime_scenarios()
{
    return {
        {"a removed event wait before a read", read_before_write, WRONG_RESULT, true},
        {"a removed event wait before a write", write_before_read, WRONG_RESULT, true},
        {"reliance on the null stream", reliance_on_the_null_stream, WRONG_RESULT, true},
        {"a pinned source reused early", source_reused_early, WRONG_RESULT},
        {"a download read early", download_read_early, WRONG_RESULT, true},
        {"a download started early", download_started_early, WRONG_RESULT, true},
        {"host access to device memory", host_access, "host code touched"},
        {"the same without protection keys", host_access_without_keys, "host code touched"},
        {"an overlong copy", overlong_copy, "out of bounds"},
        {"a copy in the wrong direction", wrong_direction, "direction"},
        {"a narrow pitch", narrow_pitch, "at least the width"},
        {"a stream of another GPU", stream_of_another_gpu, "another GPU's"},
        {"memory of another GPU", memory_of_another_gpu, "memory of GPU 0"},
        {"a lack of memory", lack_of_memory, "a call returned 2\n"},
        {"refused pinning", refused_pinning, "a call returned 2\n"},
        {"a registered source reused early", registered_source_reused_early, WRONG_RESULT},
        {"an overlong copy to registered memory", overlong_copy_to_registered, "out of bounds"},
        {"memory registered twice", registered_twice, "pinned already"},
        {"registered memory freed", registered_and_freed, "no such allocation"},
    };
}
