"""From a network to its program: rules turn layers into series, and a layout places those in memory."""
