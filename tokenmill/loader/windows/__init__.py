"""Which window is served when: orders, blends, steps and the stored state. No I/O."""
