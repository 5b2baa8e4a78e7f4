#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "pellucid/tensor/tensor.h"

namespace pellucid::distributed {

// ---- Several devices in one process. A tensor on a group of devices has the value and the shape that it would have on
// one. Its sharding says only where the elements lie, and so where the work is done.

/// `x`, whole on each of the devices.
Tensor replicate(const Tensor& x, const std::vector<std::string>& devices);
/// `x`, with an equal piece along the axis on each of the devices.
Tensor shard(const Tensor& x, const std::vector<std::string>& devices, int axis = 0);
/// `x`, on the devices of a tensor of the same shape and sharded as that is.
Tensor place_like(const Tensor& x, const Tensor& other);

struct Sharding {
  std::vector<std::string> devices;
  std::optional<int> axis;  ///< Nothing if each device has the whole tensor.
  /// How many blocks along the axis each device has. They take turns. Only a reshape makes it more than 1.
  std::int64_t blocks = 1;

  bool operator==(const Sharding&) const = default;
};

/// How the tensor lies, or will once it is computed. It is not known inside a jitted function.
Sharding sharding_of(const Tensor& x);
/// Computes the tensor, and gives what each of its devices holds, as a tensor on that device.
Tensors pieces(const Tensor& x);

// ---- Several processes, started by mpirun or srun. The first of these calls joins the job. A process that no launcher
// started is a job of one.

int rank();
int world_size();
/// The rank among the processes of this machine.
int local_rank();
/// The default device or, if that is one of several GPUs, the one for this local rank.
std::string local_device();
/// Returns when all processes have called it.
void barrier();

enum class Combine : std::uint8_t { Sum, Mean, Max, Min };

/// All processes call the same collectives in the same order, with tensors of one shape and type. Outside `jit` and
/// `grad` a collective runs at once. Its gradient is that of the sum of all processes' losses.
Tensor all_reduce(const Tensor& x, Combine combine = Combine::Sum);
/// The processes' tensors, joined along the axis in the order of their ranks.
Tensor all_gather(const Tensor& x, int axis = 0);
/// This rank's piece, along the axis, of what all_reduce gives.
Tensor reduce_scatter(const Tensor& x, Combine combine = Combine::Sum, int axis = 0);
/// The root's tensor.
Tensor broadcast(const Tensor& x, int root = 0);

struct BucketOptions {
  std::int64_t bytes = std::int64_t{25} << 20;  ///< A bucket takes neighbours in the list until it has this many.
};

/// Reduces many tensors with one collective for each bucket. Inside `jit` a bucket is sent while the later ones are
/// still being computed, so list the tensors in the order in which they become known.
Tensors all_reduce(const Tensors& tensors, Combine combine = Combine::Sum, const BucketOptions& buckets = {});

}  // namespace pellucid::distributed
