#pragma once

namespace verbshim {

// A place in one List. `Tag` tells apart the lists that one object can be in at the same time.
template <typename Tag>
class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link() { unlink(); }

 private:
  template <typename, typename>
  friend class List;

  void unlink() {
    previous_->next_ = next_;
    next_->previous_ = previous_;
    previous_ = next_ = this;
  }

  Link* previous_ = this;
  Link* next_ = this;
};

// An intrusive list, so that queueing never allocates. An element leaves it when destroyed.
template <typename T, typename Tag>
class List {
 public:
  // The current element may leave the list during a loop; no other may.
  class Iterator {
   public:
    explicit Iterator(Link<Tag>* at) : at_(at), next_(at->next_) {}
    T& operator*() const { return static_cast<T&>(*at_); }
    void operator++() { *this = Iterator(next_); }
    bool operator==(const Iterator& other) const { return at_ == other.at_; }

   private:
    friend class List;
    Link<Tag>* at_;
    Link<Tag>* next_;
  };

  [[nodiscard]] bool empty() const { return head_.next_ == &head_; }
  T& front() { return static_cast<T&>(*head_.next_); }
  T& back() { return static_cast<T&>(*head_.previous_); }
  Iterator begin() { return Iterator(head_.next_); }
  Iterator end() { return Iterator(&head_); }

  static bool holds(const Link<Tag>& element) { return element.next_ != &element; }
  static void remove(Link<Tag>& element) { element.unlink(); }

  // These do nothing if the element is in a list of this kind already.
  void push_back(Link<Tag>& element) { insert_before(head_, element); }
  void insert(Iterator before, Link<Tag>& element) { insert_before(*before.at_, element); }

  T& pop_front() {
    T& element = front();
    remove(element);
    return element;
  }

 private:
  static void insert_before(Link<Tag>& place, Link<Tag>& element) {
    if (holds(element)) return;
    element.previous_ = place.previous_;
    element.next_ = &place;
    place.previous_->next_ = &element;
    place.previous_ = &element;
  }

  Link<Tag> head_;
};

}  // namespace verbshim
