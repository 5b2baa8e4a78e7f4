#include "pellucid/device/group.h"

#include <algorithm>

#include "base/fail.h"
#include "base/join.h"
#include "device/group_backend.h"

namespace pellucid {
namespace {

/// What the handle of a group's allocation points at. create_buffer() fills it.
using Slot = std::optional<MultiBuffer>;

Slot& slot_at(void* handle) { return *static_cast<Slot*>(handle); }

class Group final : public Backend, private Allocator {
 public:
  explicit Group(std::vector<Device*> members)
      : members_(std::move(members)),
        traits_{.description = fmt::format("a group of {} devices", members_.size()),
                .renderer_switch = first().traits().renderer_switch} {}

  [[nodiscard]] const std::vector<Device*>& members() const { return members_; }

  [[nodiscard]] const BackendTraits& traits() const override { return traits_; }
  Allocator& allocator() override { return *this; }
  std::vector<Renderer*> renderers() override { return first().renderers(); }

  std::unique_ptr<LoadedModule> load(const Binary& /*binary*/) override {
    fail<DeviceError>("a kernel is loaded on one device, and not on {}", traits_.description);
  }

  void synchronize() override {
    for (Device* member : members_) member->synchronize();
  }

  [[nodiscard]] Verdict feature_verdict(std::string_view feature) const override {
    for (const Device* member : members_) {
      if (Verdict verdict = member->feature_verdict(feature); !verdict.permits()) return verdict;
    }
    return first().feature_verdict(feature);
  }

 private:
  [[nodiscard]] Backend& first() const { return members_.front()->backend(); }

  Allocation allocate(std::size_t bytes, const BufferSpec& spec) override { return {new Slot, bytes, spec}; }
  void free(const Allocation& memory) noexcept override { delete &slot_at(memory.handle); }

  void copy_in(const Allocation& to, std::size_t offset, const void* from, std::size_t bytes) override {
    slot_at(to.handle).value().copy_in(from, bytes, offset);
  }

  void copy_out(void* to, const Allocation& from, std::size_t offset, std::size_t bytes) override {
    slot_at(from.handle).value().copy_out(to, bytes, offset);
  }

  [[nodiscard]] void* address(const Allocation& memory, std::size_t offset) const override {
    if (offset != 0) fail<ValueError>("a part of a buffer of {} has no address", traits_.description);
    return memory.handle;
  }

  // A copy of a whole value is sharded as the value is, so nothing passes between the members.
  void transfer(const Allocation& to, std::size_t to_offset, const Allocation& from, std::size_t from_offset,
                std::size_t bytes) override {
    MultiBuffer& target = slot_at(to.handle).value();
    const MultiBuffer& source = slot_at(from.handle).value();
    if (bytes != to.bytes || bytes != from.bytes || target.dtype() != source.dtype())
      return Allocator::transfer(to, to_offset, from, from_offset, bytes);
    MultiBuffer copy(members_, source.size(), source.dtype(), source.rounds());
    for (std::size_t i = 0; i < members_.size(); ++i) copy.pieces()[i]->copy_from(*source.pieces()[i]);
    target = std::move(copy);
  }

  std::vector<Device*> members_;
  BackendTraits traits_;
};

}  // namespace

std::vector<std::string_view> members_in(std::string_view name) {
  std::vector<std::string_view> names;
  for (std::size_t start = 0; start <= name.size(); start += names.back().size() + 1)
    names.push_back(name.substr(start, name.find(',', start) - start));
  return names;
}

std::unique_ptr<Backend> open_group(std::string_view name) {
  std::vector<Device*> members;
  for (const std::string_view each : members_in(name)) {
    Device& member = device(each);
    if (std::ranges::count(members, &member) != 0) fail<ValueError>("the group \"{}\" has {} twice", name, each);
    members.push_back(&member);
  }
  return std::make_unique<Group>(std::move(members));
}

Device& group_of(const std::vector<std::string>& names) {
  if (names.empty()) fail<ValueError>("a group needs at least one device");
  return device(joined(names, ","));
}

std::vector<Device*> members_of(Device& device) {
  return is_group(device) ? static_cast<const Group&>(device.backend()).members() : std::vector{&device};
}

const MultiBuffer& pieces_of(const Buffer& buffer) {
  if (!is_group(buffer.device())) fail<ValueError>("a buffer of {} has no pieces", buffer.device().name());
  return slot_at(buffer.address()).value();
}

BufferPtr create_buffer(Device& group, MultiBuffer pieces) {
  const auto device_of = [](const BufferPtr& piece) { return &piece->device(); };
  if (!is_group(group) || !std::ranges::equal(pieces.pieces(), members_of(group), {}, device_of))
    fail<ValueError>("the pieces do not lie on the members of a group {}", group.name());
  // The members keep memory for reuse, so the group does not.
  auto buffer = std::make_shared<Buffer>(group, pieces.size(), pieces.dtype(), BufferSpec{.no_reuse = true}, nullptr);
  slot_at(buffer->address()) = std::move(pieces);
  return buffer;
}

}  // namespace pellucid
