"""The reference backend with matrices that an x86 CPU reads faster."""
