#pragma once

#include <boost/intrusive/list.hpp>

namespace verbshim {

namespace intrusive = boost::intrusive;

// Membership of one List, which ends when the object is destroyed. `Tag` tells apart the lists that
// one object can be in at the same time.
template <typename Tag>
using Link =
    intrusive::list_base_hook<intrusive::tag<Tag>, intrusive::link_mode<intrusive::auto_unlink>>;

// An intrusive list, so that queueing never allocates.
template <typename T, typename Tag>
class List : public intrusive::list<T, intrusive::base_hook<Link<Tag>>,
                                    intrusive::constant_time_size<false>> {
 public:
  // The library's own forms of these two also test for a state that cannot occur here.
  [[nodiscard]] bool empty() const { return this->begin() == this->end(); }
  static bool holds(const Link<Tag>& element) { return element.next_ != nullptr; }
  static void remove(Link<Tag>& element) { element.unlink(); }

  // Does nothing if the element is in a list of this kind already.
  void push_back(T& element) {
    if (!holds(element)) List::list::push_back(element);
  }
  T& pop_front() {
    T& element = this->front();
    List::list::pop_front();
    return element;
  }
  // `visit` may take its own element out of the list, and no other.
  template <typename Visit>
  void for_each(Visit visit) {
    for (auto next = this->begin(); next != this->end();) visit(*next++);
  }
};

}  // namespace verbshim
