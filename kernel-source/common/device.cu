// What the planner, which is plain C++, needs to know about the device.
#include "common/launch.cuh"

namespace orbitquant::gpu {

Device current_device() { return {platform::multiprocessors(), platform::l2_bytes()}; }

__global__ void nothing() {}

void require_usable_device() { platform::prepare(nothing, kSharedLimit); }

}  // namespace orbitquant::gpu
