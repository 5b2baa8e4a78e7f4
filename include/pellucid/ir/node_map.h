#pragma once

#include <bit>
#include <initializer_list>
#include <iterator>
#include <optional>
#include <stdexcept>
#include <tuple>
#include <type_traits>

#include "pellucid/ir/node.h"

namespace pellucid::ir {

/// What NodeMap and NodeSet share. They work as the standard's unordered containers do, and list their entries in the
/// order of insertion. Entries lie side by side and never move, and a lookup probes one flat array, so a pass over a
/// large graph makes no allocation for each node and misses the cache less. An erased entry's room is not used again.
template <class Entry>
class NodeTable {
  template <class Owner, class Item>
  class Iterator {
   public:
    using value_type = Entry;                             // NOLINT(readability-identifier-naming)
    using difference_type = std::ptrdiff_t;               // NOLINT(readability-identifier-naming)
    using iterator_category = std::forward_iterator_tag;  // NOLINT(readability-identifier-naming)

    Iterator() = default;
    Iterator(Owner* owner, std::uint32_t number) : owner_(owner), number_(number) {}

    Item& operator*() const { return *owner_->room(number_); }
    Item* operator->() const { return &**this; }
    Iterator& operator++() { return *this = {owner_, owner_->next_from(number_ + 1)}; }
    Iterator operator++(int) { return std::exchange(*this, {owner_, owner_->next_from(number_ + 1)}); }
    bool operator==(const Iterator&) const = default;

   private:
    Owner* owner_ = nullptr;
    std::uint32_t number_ = 0;
  };

 public:
  using value_type = Entry;  // NOLINT(readability-identifier-naming)
  using iterator = Iterator<NodeTable, std::conditional_t<std::is_same_v<Entry, Node>, const Node, Entry>>;  // NOLINT
  using const_iterator = Iterator<const NodeTable, const Entry>;  // NOLINT(readability-identifier-naming)

  NodeTable() = default;
  NodeTable(std::initializer_list<Entry> entries) { insert(entries.begin(), entries.end()); }
  template <std::input_iterator From>
  NodeTable(From first, From last) {
    insert(first, last);
  }
  NodeTable(const NodeTable& other) { insert(other.begin(), other.end()); }
  NodeTable(NodeTable&& other) noexcept { swap(other); }
  NodeTable& operator=(NodeTable other) noexcept {
    swap(other);
    return *this;
  }
  ~NodeTable() = default;

  iterator begin() { return {this, next_from(0)}; }
  iterator end() { return {this, kNone}; }
  [[nodiscard]] const_iterator begin() const { return {this, next_from(0)}; }
  [[nodiscard]] const_iterator end() const { return {this, kNone}; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }

  iterator find(const Node& key) { return {this, number_of(key)}; }
  [[nodiscard]] const_iterator find(const Node& key) const { return {this, number_of(key)}; }
  [[nodiscard]] bool contains(const Node& key) const { return number_of(key) != kNone; }

  std::pair<iterator, bool> insert(const Entry& entry) { return add(key_of(entry), entry); }
  template <std::input_iterator From>
  void insert(From first, From last) {
    for (; first != last; ++first) insert(*first);
  }

  std::size_t erase(const Node& key) {
    const std::uint32_t number = number_of(key);
    if (number == kNone) return 0;
    room(number).reset();
    --size_;
    return 1;
  }
  void clear() { *this = {}; }

 protected:
  /// Makes an entry of `parts`, unless there is one for `key`.
  template <class... Parts>
  std::pair<iterator, bool> add(const Node& key, Parts&&... parts) {
    if (const std::uint32_t known = number_of(key); known != kNone) return {{this, known}, false};
    if (2 * (std::size_t{used_} + 1) > slots_.size()) grow();
    if (chunk_of(used_) == chunks_.size()) chunks_.emplace_back().reserve(kFirstChunk << chunk_of(used_));
    const auto hash = static_cast<std::uint32_t>(key.hash());
    chunks_[chunk_of(used_)].emplace_back(std::in_place, std::forward<Parts>(parts)...);
    link({hash, used_++});
    ++size_;
    return {{this, used_ - 1}, true};
  }

 private:
  static constexpr std::size_t kFirstChunk = 8;
  static constexpr std::uint32_t kNone = UINT32_MAX;

  struct Slot {
    std::uint32_t hash = 0;
    std::uint32_t number = kNone;
  };

  static const Node& key_of(const Entry& entry) {
    if constexpr (std::is_same_v<Entry, Node>) {
      return entry;
    } else {
      return entry.first;
    }
  }

  /// Each chunk has room for twice as many entries as the one before.
  static std::size_t chunk_of(std::size_t number) { return std::bit_width(number / kFirstChunk + 1) - 1; }
  static std::size_t place_of(std::size_t number) { return number + kFirstChunk - (kFirstChunk << chunk_of(number)); }
  std::optional<Entry>& room(std::size_t number) { return chunks_[chunk_of(number)][place_of(number)]; }
  [[nodiscard]] const std::optional<Entry>& room(std::size_t number) const {
    return chunks_[chunk_of(number)][place_of(number)];
  }

  [[nodiscard]] std::uint32_t next_from(std::uint32_t number) const {
    while (number < used_ && !room(number)) ++number;
    return number < used_ ? number : kNone;
  }

  [[nodiscard]] std::uint32_t number_of(const Node& key) const {
    if (size_ == 0) return kNone;
    const auto hash = static_cast<std::uint32_t>(key.hash());
    for (std::size_t at = hash;; ++at) {
      const Slot& slot = slots_[at & (slots_.size() - 1)];
      if (slot.number == kNone) return kNone;
      if (slot.hash != hash) continue;
      if (const std::optional<Entry>& entry = room(slot.number); entry && key_of(*entry) == key) return slot.number;
    }
  }

  void link(Slot slot) {
    std::size_t at = slot.hash;
    while (slots_[at &= slots_.size() - 1].number != kNone) ++at;
    slots_[at] = slot;
  }

  void grow() {
    const std::size_t count = slots_.empty() ? 2 * kFirstChunk : 4 * slots_.size();
    for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(count))) {
      if (slot.number != kNone) link(slot);
    }
  }

  void swap(NodeTable& other) noexcept {
    chunks_.swap(other.chunks_);
    slots_.swap(other.slots_);
    std::swap(used_, other.used_);
    std::swap(size_, other.size_);
  }

  std::vector<std::vector<std::optional<Entry>>> chunks_;
  std::vector<Slot> slots_;
  std::uint32_t used_ = 0;
  std::uint32_t size_ = 0;
};

using NodeSet = NodeTable<Node>;

template <class T>
class NodeMap : public NodeTable<std::pair<const Node, T>> {
 public:
  using NodeTable<std::pair<const Node, T>>::NodeTable;

  template <class... Arguments>
  auto try_emplace(const Node& key, Arguments&&... arguments) {
    return this->add(key, std::piecewise_construct, std::forward_as_tuple(key),
                     std::forward_as_tuple(std::forward<Arguments>(arguments)...));
  }
  auto emplace(const Node& key, T value) { return try_emplace(key, std::move(value)); }
  T& operator[](const Node& key) { return try_emplace(key).first->second; }

  T& at(const Node& key) { return value_in(*this, key); }
  [[nodiscard]] const T& at(const Node& key) const { return value_in(*this, key); }

 private:
  static auto& value_in(auto& map, const Node& key) {
    const auto found = map.find(key);
    if (found == map.end()) throw std::out_of_range("NodeMap::at");
    return found->second;
  }
};

}  // namespace pellucid::ir
