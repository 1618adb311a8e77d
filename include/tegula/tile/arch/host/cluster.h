// The host's twin of sm90/cluster.h. A cluster address has its block's rank, plus one, in the top byte.
#pragma once

#include "tegula/tile/arch/host/barrier.h"
#include "tegula/tile/arch/host/memory.h"

namespace tegula::tile {
namespace host {

inline Block& owner(ClusterShared address) {
  return block_of_rank(static_cast<int>(address.address >> 24) - 1, "a cluster address");
}

inline Shared local(ClusterShared address) { return {address.address & 0xffffff}; }

[[gnu::noinline]] inline void count_in_cluster(Clock& published) {
  Cluster& cluster = *self->block->cluster;
  if (self->cluster_arrivals++ > cluster.phase) fault({"arrive_cluster comes twice with no wait between"});
  release(*self->warp, published);
  ++cluster.arrived;
  settle(cluster);
}

}  // namespace host

namespace arch {

inline void barrier_arrive(ClusterShared barrier) {
  settle(host::count_in(host::owner(barrier), host::local(barrier), 1, 0));
}

inline void barrier_release(ClusterShared barrier) { barrier_arrive(barrier); }

inline void barrier_wait_cluster(Shared barrier, int parity) { barrier_wait(barrier, parity); }

}  // namespace arch

inline int cluster_rank() { return host::self->block->rank; }

inline void arrive_cluster() { host::count_in_cluster(host::self->block->cluster->gathered); }

inline void arrive_cluster_relaxed() { host::count_in_cluster(host::self->block->cluster->inits_gathered); }

[[gnu::noinline]] inline void wait_cluster() {
  host::Cluster& cluster = *host::self->block->cluster;
  if (host::self->cluster_arrivals > cluster.phase) {
    cluster.waiting.push_back(host::self);
    host::suspend({"the cluster's barrier"});
  }
  host::self->warp->known.merge(cluster.completed);
  host::self->warp->known_inits.merge(cluster.inits_gathered);
}

inline ClusterShared in_block(Shared address, int rank) {
  return {static_cast<uint32_t>(rank + 1) << 24 | address.address};
}

template <class T>
T load_shared(ClusterShared address) {
  T value;
  host::load_lane<host::access_bytes<T>()>(host::owner(address), host::local(address), &value);
  return value;
}

template <class T>
void store_shared(ClusterShared address, T value) {
  host::store_lane<host::access_bytes<T>()>(host::owner(address), host::local(address), &value);
}

}  // namespace tegula::tile
