#include "tensor/cell.h"

#include <pthread.h>

#include <condition_variable>
#include <unordered_map>

#include "base/fail.h"
#include "base/fork_order.h"
#include "base/lasting.h"
#include "pellucid/base/interrupts.h"
#include "pellucid/base/threads.h"
#include "pellucid/ir/build.h"
#include "tensor/capture.h"

namespace pellucid {
namespace {

struct Registry {
  std::mutex mutex;
  std::condition_variable released;
  std::unordered_map<std::uint64_t, Cell*> pending;  // By the hash of their node.
};

Registry& registry() {
  return lasting([] { return Registry(); });
}

[[gnu::constructor(kForkOrderOfCells)]] void watch_forks() {
  const auto in_child = [] {
    std::construct_at(&registry().released);  // The threads that waited for it are gone.
    registry().mutex.unlock();
  };
  pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); }, in_child);
}

}  // namespace

Contents contents_of(BufferPtr buffer, const ir::Nodes& shape) {
  return contents_in(std::move(buffer), ir::tuple(shape));
}

Contents contents_in(BufferPtr buffer, ir::Node shape) {
  static std::atomic<std::uint64_t> next_id{1};
  Device& device = buffer->device();
  const DType dtype = buffer->dtype();
  ir::BufferInfo info{next_id.fetch_add(1, std::memory_order_relaxed), device.name(), std::move(buffer)};
  ir::Nodes sources(1);
  sources[0] = std::move(shape);
  return {.node = ir::Node(ir::Op::Buffer, dtype, std::move(sources), std::move(info)), .device = &device};
}

BufferPtr buffer_of(const ir::Node& buffer_node) {
  return std::static_pointer_cast<Buffer>(buffer_node.as<ir::BufferInfo>().storage);
}

long holders_of(const ir::Node& buffer_node) { return buffer_node.as<ir::BufferInfo>().storage.use_count(); }

CellLock::CellLock() : lock_(registry().mutex) {}

void CellLock::wait() {
  // The host takes its own lock back afterwards, and whoever has that by then may need this one.
  wait_as_guest([&] {
    registry().released.wait(lock_);
    lock_.unlock();
  });
  lock_.lock();
}

void CellLock::wake_waiters() { registry().released.notify_all(); }

Cell::Cell(Contents first, std::uint64_t capture) : contents(std::move(first)), capture(capture) {}

Cell::~Cell() {
  if (!listed_) return;
  const CellLock lock;
  delist();
}

Tensor Cell::tensor(Contents contents) {
  Capture* capture = Capture::current();
  if (capture == nullptr) return outside_capture(std::move(contents));
  Tensor tensor;
  tensor.cell_ = std::make_shared<Cell>(std::move(contents), capture->id());
  capture->adopt(tensor.cell_);
  return tensor;
}

Tensor Cell::outside_capture(Contents contents) {
  Tensor tensor;
  tensor.cell_ = std::make_shared<Cell>(std::move(contents), 0);
  if (tensor.cell_->contents.pending()) {
    const CellLock lock;
    tensor.cell_->enlist();
  }
  return tensor;
}

Cell& Cell::of(const Tensor& tensor) {
  if (!tensor.defined()) fail<ValueError>("a tensor is needed, but this one holds nothing");
  return *tensor.cell_;
}

void Cell::check_not_escaped(std::uint64_t current_capture) const {
  const std::uint64_t own = capture.load();
  if (own == 0 || own == current_capture) return;
  fail<ValueError>("this tensor has no value: it was made inside a jitted function that failed or is still running");
}

Contents Cell::read() {
  Capture* current = Capture::current();
  check_not_escaped(current != nullptr ? current->id() : 0);
  return current != nullptr && capture == 0 ? current->read(*this) : load();
}

void Cell::write(Contents next) {
  Capture* current = Capture::current();
  if (current == nullptr) capture = 0;
  if (current == nullptr || capture == current->id()) {
    store(std::move(next));
  } else {
    current->write(*this, std::move(next));
  }
}

Contents Cell::load() const {
  CellLock lock;
  while (must_wait(lock)) lock.wait();
  return contents;
}

void Cell::store(Contents next) {
  CellLock lock;
  while (busy && claimed_in_ == fork_generation()) lock.wait();
  busy = false;
  swap(lock, next);
}

bool Cell::replace(const ir::Node& expected, Contents next) {
  const CellLock lock;
  if (busy || contents.node != expected) return false;
  swap(lock, next);
  return true;
}

bool Cell::must_wait(const CellLock& /*lock*/) const {
  if (!busy || claimed_in_ == fork_generation()) return busy;
  if (being_overwritten_) {
    fail<ValueError>(
        "this tensor has no value: another thread was writing to it when the process forked. Fork between that "
        "thread's calls.");
  }
  busy = false;
  return false;
}

void Cell::swap(const CellLock& /*lock*/, Contents& other) {
  if (listed_) delist();
  std::swap(contents, other);
  if (capture == 0 && contents.pending()) enlist();
}

void Cell::enlist() {
  next_ = std::exchange(registry().pending[contents.node.hash()], this);
  previous_ = nullptr;
  if (next_ != nullptr) next_->previous_ = this;
  listed_ = true;
}

void Cell::delist() {
  if (next_ != nullptr) next_->previous_ = previous_;
  if (previous_ != nullptr) {
    previous_->next_ = next_;
  } else if (next_ != nullptr) {
    registry().pending[contents.node.hash()] = next_;
  } else {
    registry().pending.erase(contents.node.hash());
  }
  listed_ = false;
}

std::vector<CellPtr> pending_cells(const CellLock& /*lock*/, const ir::Node& node) {
  std::vector<CellPtr> cells;
  const auto collect = [&](Cell* cell) {
    for (; cell != nullptr; cell = cell->next_) {
      if (node && cell->contents.node != node) continue;
      if (CellPtr alive = cell->weak_from_this().lock()) cells.push_back(std::move(alive));
    }
  };
  const auto& pending = registry().pending;
  if (!node) {
    for (const auto& [hash, first] : pending) collect(first);
  } else if (const auto found = pending.find(node.hash()); found != pending.end()) {
    collect(found->second);
  }
  return cells;
}

Claim::~Claim() {
  if (cells_.empty()) return;
  {
    const CellLock lock;
    for (auto& [cell, next] : replacements_) cell->swap(lock, next);
    for (const CellPtr& cell : cells_) cell->busy = false;
  }
  CellLock::wake_waiters();
}

void Claim::add(const CellLock& /*lock*/, Cell& cell) {
  cells_.push_back(cell.shared_from_this());
  cell.busy = true;
  cell.claimed_in_ = fork_generation();
  cell.being_overwritten_ = false;
}

void Claim::start_overwriting(const CellLock& /*lock*/) const {
  for (const CellPtr& cell : cells_) cell->being_overwritten_ = true;
}

void Claim::replace(std::size_t i, Contents next) { replacements_.emplace_back(cells_.at(i).get(), std::move(next)); }

}  // namespace pellucid
