#include "tests/models/uverbs.h"

namespace model {

Uverbs::~Uverbs() {
  // The kernel releases whatever a closed context still holds.
  for (bool released = true; std::exchange(released, false);) {
    for (uint32_t handle = 0; handle < objects_.size(); ++handle)
      released |= take(handle) != nullptr;
  }
}

uint32_t Uverbs::add(std::unique_ptr<Object> object) {
  auto place = std::ranges::find(objects_, nullptr, &std::unique_ptr<Object>::get);
  if (place == objects_.end()) place = objects_.emplace(place);
  *place = std::move(object);
  return static_cast<uint32_t>(place - objects_.begin());
}

std::unique_ptr<Object> Uverbs::take(uint32_t handle) {
  const Object* object = find<Object>(handle);
  if (object == nullptr || object->users != 0) return nullptr;
  if (object->unlist) object->unlist();
  for (Object* other : object->used) --other->users;
  return std::move(objects_[handle]);
}

int EventFile::open(size_t record_size) {
  auto file = std::make_unique<EventFile>();
  file->pipe = std::make_shared<sim::EventPipe>(record_size);
  const int fd = file->pipe->open();
  return fd < 0 ? fd : install(fd, std::move(file));
}

std::shared_ptr<sim::EventPipe> EventFile::pipe_of(int64_t fd) {
  const auto* file = dynamic_cast<EventFile*>(find_file(static_cast<int>(fd)));
  return file != nullptr ? file->pipe : nullptr;
}

std::unique_ptr<File> open_uverbs(Host& host) { return std::make_unique<Uverbs>(host); }

}  // namespace model
