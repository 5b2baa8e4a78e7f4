#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace pellucid {

/// Maps a part of an open file until the result is dropped. Null if the system refuses. Nothing may write to it.
std::shared_ptr<std::byte> map_file(int descriptor, std::uint64_t offset, std::size_t size);

/// If `start` lies in such a mapping, gives its pages back to the system. A later read fetches them from the file
/// again.
void release_mapped_pages(const void* start);

}  // namespace pellucid
