#pragma once

#include <cstddef>
#include <list>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "pellucid/base/threads.h"

namespace pellucid {

/// A bounded map that drops what was used least recently. Any thread may call it. Nothing is destroyed while it is
/// locked, so a value's destructor may take other locks.
template <class Key, class Value, class Hash = std::hash<Key>>
class LruCache {
 public:
  explicit LruCache(std::size_t capacity) : capacity_(capacity) {}

  std::optional<Value> find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found = places_.find(key);
    if (found == places_.end()) return std::nullopt;
    entries_.splice(entries_.end(), entries_, found->second);
    return found->second->second;
  }

  /// Keeps the value that is there already, if there is one.
  void insert(const Key& key, const Value& value) {
    Entries dropped;
    const std::lock_guard lock(mutex_);
    if (places_.contains(key)) return;
    places_.emplace(key, entries_.emplace(entries_.end(), key, value));
    if (entries_.size() <= capacity_) return;
    places_.erase(entries_.front().first);
    dropped.splice(dropped.end(), entries_, entries_.begin());
  }

  /// Oldest first.
  std::vector<Value> values() {
    const std::lock_guard lock(mutex_);
    std::vector<Value> result;
    result.reserve(entries_.size());
    for (const auto& entry : entries_) result.push_back(entry.second);
    return result;
  }

 private:
  using Entries = std::list<std::pair<Key, Value>>;

  std::size_t capacity_;
  ForkSafeMutex mutex_;
  Entries entries_;
  std::unordered_map<Key, typename Entries::iterator, Hash> places_;
};

}  // namespace pellucid
