//! The machine's memory, as the kernel reckons it.

#[derive(Debug, Default, PartialEq)]
pub struct Memory {
    /// What could be had without swapping: the page cache counts as free.
    pub free: u64,
    pub total: u64,
}

impl Memory {
    pub fn read() -> Option<Self> {
        Self::parse(&std::fs::read_to_string("/proc/meminfo").ok()?)
    }

    fn parse(meminfo: &str) -> Option<Self> {
        let bytes = |field| {
            let line = meminfo.lines().find_map(|line| line.strip_prefix(field))?;
            Some(1024 * line.split_whitespace().next()?.parse::<u64>().ok()?)
        };
        Some(Self { free: bytes("MemAvailable:")?, total: bytes("MemTotal:")? })
    }

    pub fn shortage_now() -> Option<String> {
        Self::read()?.shortage()
    }

    /// Asked while a slot is free, so a shortage means that something has leaked.
    fn shortage(&self) -> Option<String> {
        const FLOOR_MIB: u64 = 512;
        let free = self.free >> 20;
        (free < FLOOR_MIB).then(|| format!("only {free} MiB of memory is free"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_page_cache_holds_is_free() {
        let with = |kib| {
            Memory::parse(&format!("MemTotal:  2048 kB\nMemFree: 1 kB\nMemAvailable:   {kib} kB\n"))
                .unwrap()
        };
        assert_eq!(with(1024), Memory { free: 1 << 20, total: 2 << 20 });
        assert_eq!(with(524_288).shortage(), None);
        assert_eq!(with(524_287).shortage().unwrap(), "only 511 MiB of memory is free");
    }
}
