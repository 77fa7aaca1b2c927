-- Claims the id. Returns a status, or where the stream ends, Redis's time in milliseconds and
-- how many entries of the lane are before this one.
if not is_owner then return {NOT_OWNER} end
local status = refusal((tail()))
if status then return {status} end
redis.call('HSET', claims, id, claim)

-- Entries are delivered in order, so all before it are pending. XLEN would count those behind.
local num_pending = redis.call('XPENDING', lane, group)[1]
local position = num_pending - #redis.call('XPENDING', lane, group, entry, '+', num_pending)
local now = redis.call('TIME')
return {(tail()), now[1] * 1000 + math.floor(now[2] / 1000), position}
