"""How each kind of request becomes parts: its tokens, and the tasks that answer them."""
