#include "zero/engine/streams.h"

cz_status cz_streams_open(cz_streams *streams, const cz_device *device, cz_error *err)
{
    *streams = (cz_streams){.device = device, .compute = device->stream};
    CZ_TRY(device->create_stream(device->context, &streams->comm, err));
    CZ_TRY(device->create_stream(device->context, &streams->copy, err));
    return device->create_event(device->context, &streams->ordering, err);
}

void cz_streams_close(cz_streams *streams)
{
    const cz_device *device = streams->device;
    if (!device)
        return;
    device->finish_stream(device->context, streams->compute, NULL);
    device->destroy_stream(device->context, streams->copy);
    device->destroy_stream(device->context, streams->comm);
    device->destroy_event(device->context, streams->ordering);
    *streams = (cz_streams){0};
}

cz_status cz_follow(const cz_streams *streams, cz_stream *later, cz_stream *earlier, cz_error *err)
{
    const cz_device *device = streams->device;
    CZ_TRY(device->record(device->context, streams->ordering, earlier, err));
    return device->wait(device->context, later, streams->ordering, err);
}

cz_status cz_streams_finish(const cz_streams *streams, cz_error *err)
{
    const cz_device *device = streams->device;
    CZ_TRY(device->finish_stream(device->context, streams->compute, err));
    CZ_TRY(device->finish_stream(device->context, streams->comm, err));
    return device->finish_stream(device->context, streams->copy, err);
}
