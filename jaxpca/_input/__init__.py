"""From whatever people hold to arrays with their names, and from there to a device."""
