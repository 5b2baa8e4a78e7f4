#pragma once

#include <stdexcept>

namespace pellucid {

/// The base of everything that Pellucid throws. A message says what, where, and what to do.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument has a wrong value or shape.
class ValueError : public Error {
 public:
  using Error::Error;
};

/// An argument has a type that the operation does not take.
class TypeError : public Error {
 public:
  using Error::Error;
};

/// An index or an axis points outside its array.
class IndexError : public Error {
 public:
  using Error::Error;
};

/// A device or the host is out of memory. The process stays usable.
class MemoryError : public Error {
 public:
  using Error::Error;
};

/// A file is missing, unreadable or malformed, or a download failed.
class FileError : public Error {
 public:
  using Error::Error;
};

/// A device, its driver or its compiler is missing or has failed.
class DeviceError : public Error {
 public:
  using Error::Error;
};

/// An invariant of Pellucid's own is broken: never the caller's fault.
class InternalError : public Error {
 public:
  using Error::Error;
};

}  // namespace pellucid
