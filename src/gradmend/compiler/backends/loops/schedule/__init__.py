"""Which loops go where: their order, their vector lanes and their threads."""
