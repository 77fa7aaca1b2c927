-- Renews the caller's leases on the entries named, and returns those that it has lost.
-- A bare XCLAIM would steal them back.
local lane, group, owner = KEYS[1], ARGV[1], ARGV[2]
local lost = {}
for i = 3, #ARGV do
  if redis.pcall('XPENDING', lane, group, ARGV[i], ARGV[i], 1, owner)[1] then
    redis.call('XCLAIM', lane, group, owner, 0, ARGV[i], 'JUSTID')
  else
    lost[#lost + 1] = ARGV[i]
  end
end
return lost
