"""The traffic that a layout is planned for and measured with."""
