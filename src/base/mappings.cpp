#include "base/mappings.h"

#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include "base/lasting.h"
#include "pellucid/base/threads.h"

namespace pellucid {
namespace {

struct Mappings {
  ForkSafeMutex mutex;
  std::map<std::byte*, std::size_t, std::greater<>> lengths;
};

Mappings& mappings() {
  return lasting([] { return Mappings(); });
}

}  // namespace

std::shared_ptr<std::byte> map_file(int descriptor, std::uint64_t offset, std::size_t size) {
  const std::size_t lead = offset % ::sysconf(_SC_PAGESIZE);
  const std::size_t length = lead + size;
  void* mapped = ::mmap(nullptr, length, PROT_READ, MAP_PRIVATE, descriptor, static_cast<off_t>(offset - lead));
  if (mapped == MAP_FAILED) return nullptr;
  auto* start = static_cast<std::byte*>(mapped);
  {
    const std::lock_guard lock(mappings().mutex);
    mappings().lengths.emplace(start, length);
  }
  return {start + lead, [start, length](std::byte*) {
            const std::lock_guard lock(mappings().mutex);
            mappings().lengths.erase(start);
            ::munmap(start, length);
          }};
}

void release_mapped_pages(const void* start) {
  const auto* inside = static_cast<const std::byte*>(start);
  const std::lock_guard lock(mappings().mutex);
  const auto found = mappings().lengths.lower_bound(inside);
  if (found != mappings().lengths.end() && std::less<>()(inside, found->first + found->second))
    ::madvise(found->first, found->second, MADV_DONTNEED);
}

}  // namespace pellucid
